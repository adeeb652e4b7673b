// Polls probed and draws the page. When probed stops answering, the page marks what it shows as stale.

import { Resource, get, hasToken, setToken, errorWords } from "./api.js";
import { Choice, RowList, byId, fill, html } from "./dom.js";
import { IncidentRow, LinkedIncident, OutageRow } from "./events.js";
import { gpuLines, gpuNotice } from "./gpus.js";
import { Boxes } from "./peers.js";
import { REPORT_AGE_MS, ReportRow, overall, stillDown, worstFirst } from "./report.js";
import { TargetRow } from "./target.js";
import { STATES, badReply, badge, causeWords, clock, duration, isPlanned, plural, spaced, readError, visible, withCommands } from "./words.js";

const POLL_MS = 2000;
const POLL_MS_PER_TARGET = 5; // a thousand targets are a megabyte, so they are asked for less often
const INCIDENTS_AGE_MS = 30000;
const OPEN_OUTAGE_AGE_MS = 5000; // its length grows
const INCIDENTS_MAX = 100;
const OUTAGES_MAX = 200;
const OPEN_MAX = 3;
const ORDER = Object.keys(STATES);
const UP = new Set(["healthy", "busy", "asleep"]);

const known = { status: null, alive: true, answeredAt: null, offline: false };
const incidents = new Resource(draw);
const report = new Resource(draw);
const boxes = new Boxes(draw);
const linked = new LinkedIncident(draw, () => (byId("filter").value = ""));
const span = new Choice("spans", "3600", draw);
const range = new Choice("ranges", "7d", draw);
const lists = {
  targets: new RowList("targets", 25, draw),
  report: new RowList("report", 10, draw),
  outages: new RowList("outages", 8, draw),
  incidents: new RowList("incidents", 8, draw),
};

async function refresh() {
  try {
    const alive = get("health").then(() => true, (error) => error.status !== 503);
    const status = await get("status");
    Object.assign(known, { status, answeredAt: Date.now(), alive: await alive, offline: false });
    fill(byId("pulse"), `Live, ${clock(known.answeredAt)}`);
  } catch (error) {
    known.offline = true;
    drawOffline(error);
  }
  document.body.classList.toggle("stale", known.offline);
  byId("silence").hidden = !known.offline;
  draw();
}

function drawOffline(error) {
  const since = known.answeredAt;
  document.title = `✕ probed is not answering · ${known.status?.host ?? location.host}`;
  fill(byId("silence"), html("b", {}, "✕ probed is not answering"),
    html("span", {}, `(${errorWords(error)}). ${since ? `What you see is from ${clock(since)} and may be wrong. ` : ""}Still trying. `),
    html("span", {}, withCommands("On that machine, run `sudo systemctl status probed`")));
  fill(byId("pulse"), since ? `No answer for ${duration(Math.max(1, Math.round((Date.now() - since) / 1000)))}` : "No answer");
  fill(byId("headline"), "State unknown");
}

function draw() {
  const { status, offline } = known;
  if (!status) return;
  const targets = Object.entries(status.targets);
  fill(byId("where"), visible(status.host));
  boxes.draw(status, offline, filter());
  // The lists below are read again as soon as a row above tells a new story.
  const changes = status.text_hidden + targets.map(([name, t]) => [name, UP.has(t.state) || t.state, t.hold, t.restarts, t.crashes]).join();
  const reportPath = `report?since=${range.value}&limit=${OUTAGES_MAX}`;
  if (!offline) {
    incidents.load(`incidents?evidence=0&limit=${INCIDENTS_MAX}`, INCIDENTS_AGE_MS, changes);
    drawHeadline(targets);
  }
  if (!offline || reportPath !== report.path) {
    report.load(reportPath, outages().some(isOpen) || targets.some(([, t]) => !t.ok) ? OPEN_OUTAGE_AGE_MS : REPORT_AGE_MS, changes);
  }
  drawCounts(targets);
  drawNotices(status);
  drawTargets(targets);
  fill(byId("gpus"), gpuLines(status));
  drawReport();
  drawOutages();
  drawIncidents();
  byId("filter").hidden = !byId("filter").value && !status.peers && Object.values(lists).every((list) => list.rows.size <= OPEN_MAX);
  fill(byId("version"), `probed ${status.version}`);
}

const records = () => Object.entries(report.value?.targets ?? {});
const outages = () => report.value?.outages ?? [];
const isOpen = (outage) => !outage.ended;

function headline(targets) {
  const some = (test, one, many) => {
    const names = targets.filter(([, target]) => test(target)).map(([name]) => name);
    if (names.length > 1) return `${names.length} of ${plural(targets.length, "target")} ${many}`;
    return names.length && `${names[0]} ${one}`;
  };
  return [
    ["✕", !known.alive && "probed has stopped probing"],
    ["✕", some((t) => !t.ok && !(t.drill && t.state === "restarting"), "needs attention", "need attention")],
    ["✕", known.status.gpu_faults.length && "A GPU needs attention"],
    ["!", some(badReply, "gave a bad reply", "gave bad replies")],
    ["!", known.status.problems.length && "probed itself needs attention"],
    ["!", some((t) => t.state === "suspect" || t.warnings.length, "may have a problem", "may have problems")],
    ["!", boxes.doubt()],
    ["↻", some((t) => t.drill, "is in a planned drill", "are in a planned drill")],
    ["↑", some((t) => t.state === "starting", "is starting", "are starting")],
    ["✓", targets.length ? "Nothing needs attention" : "No targets"],
  ].find(([, words]) => words);
}

function drawHeadline(targets) {
  let [sign, words] = headline(targets);
  // Trouble on another box joins trouble here, and outranks anything milder.
  const elsewhere = boxes.trouble();
  if (elsewhere) [sign, words] = ["✕", sign === "✕" ? `${words}, and ${elsewhere}` : elsewhere];
  document.title = `${sign} ${words} · ${known.status.host}`;
  fill(byId("headline"), words);
}

function drawCounts(targets) {
  fill(byId("counts"), known.offline && html("span", { class: "dim" }, "Last known:"), ORDER.map((state) => {
    const count = targets.filter(([, target]) => target.state === state).length;
    return count && badge(STATES[state], `${count} ${spaced(state)}`);
  }));
}

function drawNotices(status) {
  const notice = (tone, title, text) => html("p", { class: `notice ${tone}` }, html("b", {}, title), " ", withCommands(text));
  fill(byId("notices"),
    !known.alive && notice("bad", "Stalled.", "probed answers, but its probes are not running. The states below may be old. Run `sudo systemctl restart probed`"),
    gpuNotice(status),
    status.problems.map((problem) => notice("bad", "Problem:", problem)),
    status.dry_run && notice("", "Dry run.", "probed watches and restarts nothing."));
  byId("unlock").hidden = !status.text_hidden;
  fill(byId("unlock-why"), hasToken() ? "That token is wrong. " : "Replies and reasons need the token. ",
    withCommands("It is in probed's state folder, usually here: `sudo cat /var/lib/probed/token`"));
}

// Trouble first. The rest keep the config's order, so that no row jumps when it turns busy.
function rank(target) {
  if (target.unexplained) return ORDER.indexOf("unhealthy");
  if (badReply(target)) return ORDER.indexOf("suspect");
  const calm = ORDER.indexOf("starting");
  return Math.min(ORDER.indexOf(target.state), target.warnings.length ? calm : calm + 1);
}

// A state's name matches only that state, since "unhealthy" contains "healthy".
// A row about the past matches by its target as that is now, and by its `own` words.
function filter() {
  const words = byId("filter").value.toLowerCase().replace(/gave\s+up?/, "gave_up").split(/\s+/);
  return (name, { state = "", model, unit, server, cause, hold, paused_until, warnings = [] } = {}, ...own) => {
    const text = [name, model, unit, server, cause, hold, paused_until && "paused", ...warnings, ...own].join(" ").toLowerCase();
    return words.every((word) => (ORDER.includes(word) ? word === state : state.startsWith(word) || text.includes(word)));
  };
}

function matchingEvents(events) {
  const matches = filter();
  return events.filter(({ target, model, unit, cause, causes = cause ? [cause] : [], drill }) =>
    matches(target, known.status.targets[target], model, unit, ...causes, ...causes.map(causeWords),
      drill ? "planned drill" : isPlanned(cause) ? "planned" : ""));
}

function drawTargets(targets) {
  const matches = filter();
  const matching = targets.filter((entry) => matches(...entry)).sort(([, a], [, b]) => rank(a) - rank(b));
  const ageS = (Date.now() - known.answeredAt) / 1000;
  lists.targets.draw(matching, {
    make: (name, target, index) => new TargetRow(name, index < OPEN_MAX && (targets.length <= OPEN_MAX || !target.ok)),
    context: {
      now: Date.parse(known.status.time) + ageS * 1000, ageS, offline: known.offline,
      span: span.value, incidents: incidents.value?.incidents ?? [],
      range: range.value, records: new Map(records()), outages: outages(),
    },
    whenEmpty: targets.length ? "No target matches." : "The config names no targets.",
  });
}

// An empty list reads as "none" only after a successful response.
const nothing = (resource, words) => (resource.error ? "Not known." : resource.value ? words : "Reading…");

function drawReport() {
  const [matches, all] = [filter(), records()];
  const matching = all.filter(([name, { causes }]) =>
    matches(name, known.status.targets[name], ...Object.keys(causes).flatMap((cause) => [cause, causeWords(cause)])));
  fill(byId("report-note"), readError("The report", report), matching.length && overall(range.value, report.value.until, matching));
  lists.report.draw(worstFirst(matching), {
    make: (name) => new ReportRow(name),
    context: range.value,
    pinned: stillDown,
    whenEmpty: nothing(report, all.length ? "No target matches the filter." : "Nothing on record yet."),
  });
}

function drawOutages() {
  const [all, total] = [outages(), report.value?.outages_total];
  fill(byId("outages-note"), total > all.length && html("p", { class: "dim" }, `The latest ${all.length} of ${plural(total, "outage")}.`));
  lists.outages.draw(matchingEvents(all).map((outage) => [outage.id, outage]), {
    make: () => new OutageRow(),
    pinned: isOpen,
    whenEmpty: nothing(report, all.length ? "No outage matches the filter." : `None in the last ${range.value}.`),
  });
}

function drawIncidents() {
  const latest = incidents.value?.incidents;
  const all = linked.among(latest);
  fill(byId("incidents-note"), readError("Incidents", incidents), linked.note(),
    latest?.length >= INCIDENTS_MAX && html("p", { class: "dim" }, `The latest ${INCIDENTS_MAX} incidents.`));
  lists.incidents.draw(matchingEvents(all).map((incident) => [incident.id, incident]), {
    make: () => new IncidentRow(),
    context: { outages: outages(), textHidden: known.status.text_hidden },
    pinned: ({ id }) => id === linked.id,
    whenEmpty: nothing(incidents, all.length ? "No incident matches the filter." : "None on record."),
  });
  // The report's rows stand above, and would push the incident out of view if they came later.
  if (report.value || report.error) linked.open(lists.incidents, byId("incidents-note"));
}

byId("filter").addEventListener("input", () => {
  for (const list of Object.values(lists)) list.rewind();
  draw();
});
byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  setToken(byId("token").value);
  event.target.reset();
  refresh();
});
// A browser slows the timers of a background tab.
document.addEventListener("visibilitychange", () => document.hidden || refresh());

async function poll() {
  try {
    await refresh();
  } finally {
    setTimeout(poll, POLL_MS + POLL_MS_PER_TARGET * Object.keys(known.status?.targets ?? {}).length);
  }
}

fill(byId("where"), location.host);
poll();
