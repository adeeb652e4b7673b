// Polls probed and draws the page. Old facts never pass for new: when probed stops, the page says so.

import { get, hasToken, setToken } from "./api.js";
import { byId, fill, html, place } from "./dom.js";
import { IncidentRow } from "./incidents.js";
import { TargetRow } from "./target.js";
import { STATES, badge, clock, duration, plural, spaced, visible } from "./words.js";

const POLL_MS = 2000;
const POLL_MS_PER_TARGET = 5; // a thousand targets are a megabyte, so they are asked for less often
const INCIDENTS_AGE_MS = 30000;
const INCIDENTS_MAX = 100;
const TARGETS_STEP = 25;
const INCIDENTS_STEP = 8;
const OPEN_MAX = 3;
const ORDER = Object.keys(STATES);

const view = { span: Number(sessionStorage.getItem("probed-span")) || 3600, targets: TARGETS_STEP, incidents: INCIDENTS_STEP };
const known = { status: null, alive: true, incidents: [], incidentsKey: "", incidentsAt: 0, answeredAt: null };
let targetRows = new Map();
let incidentRows = new Map();

async function refresh() {
  try {
    const alive = get("health").then(() => true, (error) => error.status !== 503);
    const status = await get("status");
    await refreshIncidents(status);
    Object.assign(known, { status, alive: await alive, answeredAt: Date.now() });
  } catch (error) {
    return drawSilence(error);
  }
  document.body.classList.remove("stale");
  byId("silence").hidden = true;
  fill(byId("pulse"), `Live, ${clock(known.answeredAt)}`);
  draw();
}

async function refreshIncidents(status) {
  const key = status.text_hidden + Object.values(status.targets).map((t) => t.state + t.restarts).join();
  if (key === known.incidentsKey && performance.now() - known.incidentsAt < INCIDENTS_AGE_MS) return;
  // A slow store must not hide the targets. The next poll tries again.
  const answer = await get(`incidents?evidence=0&limit=${INCIDENTS_MAX}`).catch(() => null);
  if (answer) Object.assign(known, { incidents: answer.incidents, incidentsKey: key, incidentsAt: performance.now() });
}

function drawSilence(error) {
  const since = known.answeredAt;
  const cause = error.status ? error.message : error.name === "TimeoutError" ? "it timed out" : "no connection";
  document.title = "✕ probed is not answering";
  document.body.classList.add("stale");
  byId("silence").hidden = false;
  fill(byId("silence"), html("b", {}, "✕ probed is not answering"),
    html("span", {}, `(${cause}). ${since ? `What you see is from ${clock(since)} and may be wrong. ` : ""}Still trying.`));
  fill(byId("pulse"), since ? `No answer for ${duration(Math.max(1, Math.round((Date.now() - since) / 1000)))}` : "No answer");
  fill(byId("headline"), "State unknown");
}

function draw() {
  for (const button of byId("spans").children) button.ariaPressed = String(Number(button.dataset.span) === view.span);
  if (!known.status || document.body.classList.contains("stale")) return;
  const targets = Object.entries(known.status.targets);
  drawSummary(targets);
  drawNotices(known.status);
  drawTargets(targets);
  drawIncidents();
}

function headline(targets) {
  const some = (entries, one, many) =>
    entries.length === 1 ? `${entries[0][0]} ${one}` : `${entries.length} of ${plural(targets.length, "target")} ${many}`;
  const urgent = targets.filter(([, t]) => !t.ok);
  const doubtful = targets.filter(([, t]) => t.state === "suspect" || t.warnings.length);
  if (!known.alive) return ["✕", "probed has stopped probing"];
  if (urgent.length) return ["✕", some(urgent, "needs attention", "need attention")];
  if (known.status.problems.length) return ["!", "probed itself needs attention"];
  if (doubtful.length) return ["!", some(doubtful, "bears watching", "bear watching")];
  return ["✓", targets.length ? "Nothing needs attention" : "No targets"];
}

function drawSummary(targets) {
  const [sign, words] = headline(targets);
  document.title = `${sign} ${words} · probed`;
  fill(byId("headline"), words);
  fill(byId("counts"), ORDER.map((state) => {
    const count = targets.filter(([, target]) => target.state === state).length;
    return count && badge(STATES[state], `${count} ${spaced(state)}`);
  }));
  fill(byId("version"), `probed ${known.status.version}`);
}

function drawNotices(status) {
  const notice = (tone, title, text) => html("p", { class: `notice ${tone}` }, html("b", {}, title), " ", visible(text));
  fill(byId("notices"),
    !known.alive && notice("bad", "Stalled.", "probed answers, but its probes are not running. The states below may be old."),
    status.problems.map((problem) => notice("bad", "Problem:", problem)),
    status.dry_run && notice("", "Dry run.", "probed watches and restarts nothing."));
  byId("unlock").hidden = !status.text_hidden;
  fill(byId("unlock-why"), hasToken() ? "That token is wrong. " : "Replies and reasons need the token. ",
    'It is in the file "token" in probed\'s state folder.');
}

// Trouble first. The rest keep the config's order, so that no row jumps when it turns busy.
function rank({ state, warnings, unexplained }) {
  if (unexplained) return ORDER.indexOf("unhealthy");
  const calm = ORDER.indexOf("starting");
  return Math.min(ORDER.indexOf(state), warnings.length ? calm : calm + 1);
}

function drawTargets(targets) {
  const words = byId("filter").value.toLowerCase().split(/\s+/);
  const matching = targets
    .filter(([name, t]) => {
      const text = [name, t.state, t.model, t.unit, t.server, t.cause, t.hold, ...t.warnings].join(" ").toLowerCase();
      return words.every((word) => text.includes(word));
    })
    .sort(([, a], [, b]) => rank(a) - rank(b));
  const context = { now: Date.parse(known.status.time), span: view.span, incidents: known.incidents };
  targetRows = new Map(matching.slice(0, view.targets).map(([name, target], index) => {
    const open = index < OPEN_MAX && (targets.length <= OPEN_MAX || !target.ok);
    const row = targetRows.get(name) ?? new TargetRow(name, open);
    row.update(target, context);
    return [name, row];
  }));
  list("targets", targetRows, targets.length ? "No target matches." : "The config names no targets.");
  byId("filter").hidden = targets.length <= OPEN_MAX && !byId("filter").value;
  byId("more-targets").hidden = matching.length <= view.targets;
  fill(byId("more-targets"), `Show more (${targetRows.size} of ${matching.length} shown)`);
}

function drawIncidents() {
  incidentRows = new Map(known.incidents.slice(0, view.incidents).map((incident) => {
    const row = incidentRows.get(incident.id) ?? new IncidentRow();
    row.update(incident);
    return [incident.id, row];
  }));
  list("incidents", incidentRows, "None on record.");
  byId("more-incidents").hidden = known.incidents.length <= view.incidents;
}

function list(id, rows, whenEmpty) {
  if (rows.size) place(byId(id), [...rows.values()].map((row) => row.node));
  else fill(byId(id), html("p", { class: "empty" }, whenEmpty));
}

function on(id, type, change) {
  byId(id).addEventListener(type, (event) => {
    change(event);
    draw();
  });
}

on("filter", "input", () => (view.targets = TARGETS_STEP));
on("more-targets", "click", () => (view.targets += TARGETS_STEP));
on("more-incidents", "click", () => (view.incidents += INCIDENTS_STEP));
on("spans", "click", ({ target }) => {
  view.span = Number(target.dataset.span ?? view.span);
  sessionStorage.setItem("probed-span", view.span);
});
byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  setToken(byId("token").value);
  event.target.reset();
  refresh();
});
// A browser slows the timers of a tab that is out of sight.
document.addEventListener("visibilitychange", () => document.hidden || refresh());

async function poll() {
  try {
    await refresh();
  } finally {
    setTimeout(poll, POLL_MS + POLL_MS_PER_TARGET * Object.keys(known.status?.targets ?? {}).length);
  }
}

fill(byId("where"), location.host);
draw();
poll();
