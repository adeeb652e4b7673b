// One target: a row that says how it is, which opens to its evidence and charts.

import { Resource } from "./api.js";
import { Chart, MEASURES, Plot, timeScale, timeline } from "./charts.js";
import { facts, fill, html, place } from "./dom.js";
import { gpuUses } from "./gpus.js";
import { availability } from "./report.js";
import {
  ago, appearance, badge, causeWords, clock, cutOff, duration, finding, holdWords, incidentLink, plural, readError, reply,
  serverError, spaced, verdictWords, visible, warningWords, withCommands,
} from "./words.js";

const HISTORY_AGE_MS = [2000, 60000];
const SLOTS = 90;
const QUOTED_CHARS = 20; // a reason that quotes this much of the reply has said it already
const GARBAGE_CHARS = 120; // of a bad reply in the row itself; the open row has the rest

export class TargetRow {
  constructor(name, open) {
    this.name = name;
    this.history = new Resource(() => this.draw());
    this.timeline = new Plot();
    this.charts = Object.entries(MEASURES).map(([key, measure]) => [key, new Chart(measure)]);
    this.parts = Object.fromEntries(
      ["state", "who", "why", "past", "figures", "charts"].map((part) => [part, html("div", { class: part })]));
    this.parts.facts = html("dl", {});
    const { state, who, why, past, figures, facts, charts } = this.parts;
    this.node = html("details", { class: "target", "data-name": name },
      html("summary", {}, state, who, why, past, figures), html("div", { class: "body" }, facts, charts));
    this.node.open = open;
    this.node.addEventListener("toggle", () => this.draw());
  }

  // History is read anew when half a slot has passed or the target has changed, not at every update.
  // While probed is offline, the history that is shown stays.
  update(target, context) {
    Object.assign(this, { target, context });
    const path = `history/${encodeURIComponent(this.name)}?span=${context.span}`;
    const maxAge = Math.min(Math.max((context.span / SLOTS) * 500, HISTORY_AGE_MS[0]), HISTORY_AGE_MS[1]);
    if (!context.offline || path !== this.history.path) this.history.load(path, maxAge, `${target.state} ${target.cause}`);
    this.draw();
  }

  draw() {
    const { target, parts } = this;
    const { now, ageS, offline, records, range } = this.context;
    const [incidents, outages] = [this.context.incidents, this.context.outages].map((all) => all.filter((each) => each.target === this.name));
    const record = records.get(this.name);
    const probe = target.last_probe;
    const history = this.history.error ? null : this.history.value;
    const scale = history && timeScale(history, incidents, outages);
    this.node.dataset.tone = appearance(target)[0];
    fill(parts.state, offline && html("span", { class: "dim" }, "was "), badge(appearance(target), spaced(target.state)),
      !target.ok && target.since && html("p", { class: "since dim" }, `since ${clock(target.since)}`));
    fill(parts.who, html("h3", {}, this.name), html("p", { class: "dim" }, visible(target.model ?? target.server ?? "")));
    fill(parts.why, why(target, now), currentIncident(target, outages));
    if (history) {
      this.timeline.show(timeline(history, scale));
      place(parts.past, [this.timeline.node]);
    } else fill(parts.past, readError("History", this.history) || html("p", { class: "dim" }, "Reading…"));
    fill(parts.figures,
      html("p", { class: "share" },
        record?.availability == null ? "–" : [html("b", {}, availability(record)), html("span", { class: "dim" }, ` available, last ${range}`)]),
      html("p", { class: "age dim" }, probe ? `probed ${ago(Math.max((probe.age_s ?? 0) + ageS, offline ? 1 : 0))}` : "no probe yet"));
    if (!this.node.open) return;
    fill(parts.facts, facts(details(target, incidents[0])));
    place(parts.charts, history ? this.charts.map(([, chart]) => chart.node) : []);
    if (history) this.drawCharts(history.slots, scale);
  }

  drawCharts(slots, scale) {
    for (const [key, chart] of this.charts) {
      const broken = (at) => !slots[at] || (slots[at].verdict !== "ok" && slots[at][key] === null);
      const [latest, baseline] = [this.target.last_probe?.[key], this.target.baseline[key]];
      chart.show(slots.map((slot) => slot?.[key] ?? null), scale, { latest, baseline, broken });
    }
  }
}

function currentIncident(target, outages) {
  const id = !target.ok && outages.find(({ ended }) => !ended)?.incidents.at(-1);
  return id && html("p", { class: "link" }, incidentLink(id, `Evidence for the latest restart (incident ${id})`));
}

function why(target, now) {
  const text = target.last_probe?.text;
  const garbage = target.cause && text?.trim() && [...text];
  const [reason, held] = reasons(target);
  const until = (time) => {
    const leftS = Math.round((Date.parse(time) - now) / 1000);
    return ` until ${clock(time)}${leftS > 0 ? ` (${duration(leftS)} more)` : ""}`;
  };
  const flag = (key, words) => html("p", { class: "flag", "data-key": key }, withCommands(words));
  const pauseEndsHold = target.hold === "paused" && Math.abs(Date.parse(target.hold_until) - Date.parse(target.paused_until)) < 1000;
  return [
    target.server_error && html("p", { class: "reason", "data-key": "error" }, serverError(target.server_error, "status")),
    // A bad reply gets a line of its own, so the reason need not quote it too.
    reason && html("p", { class: "reason" }, withCommands(garbage ? reason.replace(`: ${target.last_probe.quote}`, "") : reason)),
    garbage
      ? html("p", { class: "garbage" }, reply(garbage.slice(0, GARBAGE_CHARS).join("")), garbage.length > GARBAGE_CHARS && "…")
      : text && !reason?.includes(`"${text.slice(0, QUOTED_CHARS)}`) && html("p", { class: "said" }, reply(text)),
    target.drill && flag("drill", "Planned: this restart is a drill, and nothing is wrong"),
    target.hold && flag("hold", `Restart held${target.hold_until ? until(target.hold_until) : ""}: ${held}`),
    // Beside a longer hold, a countdown would promise a restart when the pause ends.
    target.paused_until && !pauseEndsHold && flag("pause", target.hold
      ? `Paused by an operator until ${clock(target.paused_until)}`
      : `Paused${until(target.paused_until)}: probed watches it, but will not restart it`),
    target.muted && flag("muted", "Alerts are muted"),
    target.proxy?.spare && target.proxy.spare !== "idle" && flag("spare", `Spare: ${spareWords(target.proxy)}`),
    target.warnings.map((name) => flag(name, [warningWords(name), target.warning_details[name]].filter(Boolean).join(": "))),
    nextStep(target),
  ];
}

// A probe's own advice can quote the model, so it stands apart.
function nextStep({ advice, state_advice: stateAdvice, ok, last_probe: probe }) {
  const general = advice === null && !ok ? "Enter the token above to see it, or run `sudo probed status` on that machine." : stateAdvice;
  const own = advice !== stateAdvice && probe?.advice;
  if (!general && !own) return null;
  return html("div", { class: "advice" },
    html("p", {}, html("b", {}, "Next step: "), withCommands(general || own)),
    general && own && html("p", { class: "dim" }, withCommands(`Also: ${own}`)));
}

// Without the token, the sentences are hidden and only the names are left.
function reasons({ state_reason, hold_reason, cause, hold }) {
  return [state_reason || (cause && causeWords(cause)), hold_reason || (hold && holdWords(hold))];
}

function proxyWords(target) {
  const { connected, waiting } = target.proxy;
  if (cutOff(target)) return "not responding";
  return connected ? `up${waiting ? `, ${plural(waiting, "request")} waiting` : ""}` : "not connected";
}

function spareWords({ spare, spared, spare_problem: problem }) {
  const state = { idle: "not in use", standing_in: "standing in", failed: "failed its latest request" }[spare];
  return `${state}${problem ? ` (${problem})` : ""}, has answered ${plural(spared, "request")}`;
}

function details(target, incident) {
  const { last_probe: probe, proxy, traffic } = target;
  const lines = (texts) => texts.length && texts.map((text) => html("p", {}, visible(text)));
  const causes = Object.entries(traffic.causes).map(([cause, count]) => `${count} × ${causeWords(cause)}`).join(", ");
  const models = Object.entries(target.models);
  return [
    ["Reply", probe && (probe.text === null ? html("span", { class: "dim" }, "needs the token") : reply(probe.text))],
    ["Reasoning", probe?.reasoning && reply(probe.reasoning)],
    [target.cause ? "Finding" : "Remark", probe && finding(probe, target.cause, target.reason)],
    ["Advice", probe?.advice && !target.advice?.includes(probe.advice) && withCommands(probe.advice)],
    ["Last probe", probe && `at ${clock(probe.time)}, took ${duration(probe.total_s ?? 0)}`],
    ["Models", models.length > 1 && lines(models.map(([name, model]) => `${name}: ${verdictWords(model)}`))],
    ["Server", visible([target.server, target.server_version].filter(Boolean).join(" "))],
    ["Unit", target.unit && visible(target.unit)],
    ["GPU", gpuUses(target)],
    ["Restarts", (target.unit || target.restarts > 0) && `${target.restarts || "none"} recently`],
    ["Incident", incident && incidentLink(incident.id, `${incident.id}, at ${clock(incident.time)}${incident.drill ? " (a planned drill)" : ""}`)],
    ["Proxy", proxy && `${visible(proxy.address)}, ${proxyWords(target)}`],
    ["Spare", proxy?.spare === "idle" && withCommands(spareWords(proxy))],
    ["Cut streams", proxy?.continued && `${proxy.continued} finished by the proxy`],
    ["In use", target.turns && `${plural(target.turns, "request")} in progress`],
    ["Users' replies", traffic.ok + traffic.unavailable && `${traffic.ok} good, ${traffic.unavailable} bad${causes && ` (${causes})`}`],
  ];
}
