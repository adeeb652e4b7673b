// One target: a row that says how it is, which opens to its evidence and charts.

import { Resource } from "./api.js";
import { Chart, MEASURES, Plot, timeScale, timeline } from "./charts.js";
import { facts, fill, html, place } from "./dom.js";
import { gpuUses } from "./gpus.js";
import {
  ago, appearance, badge, causeWords, clock, cutOff, duration, finding, holdWords, percent, readError, reply, serverError, spaced, verdictWords,
  visible, warningWords, withCommands,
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
    const { now, ageS, offline, incidents } = this.context;
    const probe = target.last_probe;
    const history = this.history.error ? null : this.history.value;
    const scale = history && timeScale(history, incidents.filter(({ target }) => target === this.name));
    this.node.dataset.tone = appearance(target)[0];
    fill(parts.state, offline && html("span", { class: "dim" }, "was "), badge(appearance(target), spaced(target.state)));
    fill(parts.who, html("h3", {}, this.name), html("p", { class: "dim" }, visible(target.model ?? target.server ?? "")));
    fill(parts.why, why(target, now));
    if (history) {
      this.timeline.show(timeline(history, scale));
      place(parts.past, [this.timeline.node]);
    } else fill(parts.past, readError("History", this.history) || html("p", { class: "dim" }, "Reading…"));
    fill(parts.figures,
      html("p", { title: "Share of the time shown in which the latest probe found no fault" },
        history?.availability == null ? "–" : [html("b", {}, percent(history.availability)), html("span", { class: "dim" }, " up")]),
      html("p", { class: "age dim" }, probe ? ago(Math.max((probe.age_s ?? 0) + ageS, offline ? 1 : 0)) : "no probe yet"));
    if (!this.node.open) return;
    fill(parts.facts, facts(details(target)));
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

function why(target, now) {
  const text = target.last_probe?.text;
  const garbage = target.cause && text?.trim() && [...text];
  const [reason, held] = reasons(target);
  const until = (time) => {
    const leftS = Math.round((Date.parse(time) - now) / 1000);
    return ` until ${clock(time)}${leftS > 0 ? ` (${duration(leftS)} more)` : ""}`;
  };
  const flag = (key, words) => html("p", { class: "flag", "data-key": key }, visible(words));
  const heldByPause = target.hold === "paused" && target.hold_until;
  return [
    target.server_error && html("p", { class: "reason", "data-key": "error" }, serverError(target.server_error, "status")),
    // A bad reply gets a line of its own, so the reason need not quote it too.
    reason && html("p", { class: "reason" }, visible(garbage ? reason.replace(`: ${target.last_probe.quote}`, "") : reason)),
    garbage
      ? html("p", { class: "garbage" }, reply(garbage.slice(0, GARBAGE_CHARS).join("")), garbage.length > GARBAGE_CHARS && "…")
      : text && !reason?.includes(`"${text.slice(0, QUOTED_CHARS)}`) && html("p", { class: "said" }, reply(text)),
    target.drill && flag("drill", "A drill is under way"),
    target.hold && flag("hold", `Restart held${target.hold_until ? until(target.hold_until) : ""}: ${held}`),
    target.paused_until && !heldByPause && flag("pause", `Paused${until(target.paused_until)}`),
    target.muted && flag("muted", "Alerts are muted"),
    target.proxy?.spare && target.proxy.spare !== "idle" && flag("spare", `Spare: ${spareWords(target.proxy)}`),
    target.warnings.map((name) => flag(name, [warningWords(name), target.warning_details[name]].filter(Boolean).join(": "))),
    nextStep(target),
  ];
}

// A probe's own advice can quote the model, so it stands apart and nothing in it is shown as a command.
function nextStep({ advice, state_advice: stateAdvice, ok, last_probe: probe }) {
  const general = advice === null && !ok ? "enter the token above, or run `probed status` on that machine." : stateAdvice;
  const own = advice !== stateAdvice && probe?.advice;
  if (!general && !own) return null;
  return html("div", { class: "advice" },
    html("p", {}, html("b", {}, "Next step: "), general ? withCommands(general) : visible(own)),
    general && own && html("p", { class: "dim" }, `Also, ${visible(own)}`));
}

// Without the token, the sentences are hidden and only the names are left.
function reasons({ state_reason, hold_reason, cause, hold }) {
  return [state_reason || (cause && causeWords(cause)), hold_reason || (hold && holdWords(hold))];
}

function proxyWords(target) {
  const { connected, waiting } = target.proxy;
  if (cutOff(target)) return "not responding";
  return connected ? `up${waiting ? `, holds ${waiting}` : ""}` : "not connected";
}

function spareWords({ spare, spared, spare_problem: problem }) {
  const state = { idle: "not in use", standing_in: "standing in", failed: "failed its latest request" }[spare];
  return `${state}${problem ? ` (${problem})` : ""}, has answered ${spared}`;
}

function details(target) {
  const { last_probe: probe, proxy, traffic } = target;
  const lines = (texts) => texts.length && texts.map((text) => html("p", {}, visible(text)));
  const causes = Object.entries(traffic.causes).map(([cause, count]) => `${count} × ${causeWords(cause)}`).join(", ");
  const models = Object.entries(target.models);
  return [
    ["Reply", probe && (probe.text === null ? html("span", { class: "dim" }, "needs the token") : reply(probe.text))],
    ["Reasoning", probe?.reasoning && reply(probe.reasoning)],
    [target.cause ? "Finding" : "Remark", probe && finding(probe, target.cause, target.reason)],
    ["Advice", probe?.advice && !target.advice?.includes(probe.advice) && visible(probe.advice)],
    ["Last probe", probe && `at ${clock(probe.time)}, took ${duration(probe.total_s ?? 0)}`],
    ["Models", models.length > 1 && lines(models.map(([name, model]) => `${name}: ${verdictWords(model)}`))],
    ["Server", visible([target.server, target.server_version].filter(Boolean).join(" "))],
    ["Unit", target.unit && visible(target.unit)],
    ["GPU", gpuUses(target)],
    ["Restarts", (target.unit || target.restarts > 0) && `${target.restarts} recent`],
    ["Proxy", proxy && `${visible(proxy.address)}, ${proxyWords(target)}`],
    ["Spare", proxy?.spare === "idle" && spareWords(proxy)],
    ["Cut streams", proxy?.continued && `${proxy.continued} finished`],
    ["Turns", target.turns && `${target.turns} open`],
    ["Traffic", traffic.ok + traffic.unavailable && `${traffic.ok} good, ${traffic.unavailable} bad${causes && ` (${causes})`}`],
  ];
}
