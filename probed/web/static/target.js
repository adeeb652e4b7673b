// One target: a row that says how it is, which opens to its evidence and charts.

import { get } from "./api.js";
import { chart, timeline } from "./charts.js";
import { facts, fill, html } from "./dom.js";
import { ago, badge, clock, duration, look, percent, rate, reply, spaced, visible } from "./words.js";

const HISTORY_AGE_MS = [2000, 60000];
const HELD = "; restart held: ";
const QUOTED_CHARS = 20; // a reason that quotes this much of the reply has said it already

export class TargetRow {
  constructor(name, open) {
    this.name = name;
    this.parts = Object.fromEntries(
      ["state", "who", "why", "past", "figures", "charts"].map((part) => [part, html("div", { class: part })]));
    this.parts.facts = html("dl", {});
    const { state, who, why, past, figures, facts, charts } = this.parts;
    this.node = html("details", { class: "target", "data-name": name },
      html("summary", {}, state, who, why, past, figures), html("div", { class: "body" }, facts, charts));
    this.node.open = open;
    this.node.addEventListener("toggle", () => this.draw());
  }

  update(target, { now, span, incidents }) {
    Object.assign(this, { target, now, incidents: incidents.filter(({ target }) => target === this.name) });
    this.draw();
    this.refreshHistory(span);
  }

  // History is read anew when a slot has passed or the target has changed, not at every update.
  async refreshHistory(span) {
    const key = `${span} ${this.target.state} ${this.target.cause}`;
    const maxAge = Math.min(Math.max((this.history?.slot_s ?? 0) * 500, HISTORY_AGE_MS[0]), HISTORY_AGE_MS[1]);
    if (key === this.historyKey && performance.now() - this.historyAt < maxAge) return;
    [this.historyKey, this.historyAt] = [key, performance.now()];
    const history = await get(`history/${encodeURIComponent(this.name)}?span=${span}`).catch(() => null);
    if (key !== this.historyKey) return;
    if (history) this.history = history;
    else this.historyKey = null;
    this.draw();
  }

  draw() {
    const { target, history, incidents, parts } = this;
    const probe = target.last_probe;
    this.node.dataset.tone = look(target)[0];
    fill(parts.state, badge(look(target), spaced(target.state)));
    fill(parts.who, html("h3", {}, this.name), html("p", { class: "dim" }, visible(target.model ?? target.server ?? "")));
    fill(parts.why, why(target, this.now));
    fill(parts.past, history && timeline(history, incidents));
    fill(parts.figures,
      html("p", { title: "Share of the time shown in which the latest probe found no fault" },
        history?.availability == null ? "–" : [html("b", {}, percent(history.availability)), html("span", { class: "dim" }, " up")]),
      html("p", { class: "dim" }, probe ? ago(probe.age_s ?? 0) : "no probe yet"));
    if (!this.node.open) return;
    fill(parts.facts, facts(details(target)));
    const measure = (title, key, format) =>
      chart({ title, history, incidents, key, format, latest: probe?.[key], baseline: target.baseline[key] });
    fill(parts.charts, history && [
      measure("First token", "first_token_s", duration), measure("Speed", "tokens_per_s", rate)]);
  }
}

function why(target, now) {
  const probe = target.last_probe;
  const until = (time) => ` until ${clock(time)} (${duration(Math.max(1, Math.round((Date.parse(time) - now) / 1000)))} more)`;
  const [reason, held] = reasons(target);
  const flag = (text) => html("p", { class: "flag" }, text);
  return [
    reason && html("p", { class: "reason" }, visible(reason)),
    probe?.text && !reason?.includes(`"${probe.text.slice(0, QUOTED_CHARS)}`) && html("p", { class: "said" }, reply(probe.text)),
    target.hold && flag(visible(`Restart held${target.hold_until ? until(target.hold_until) : ""}: ${held}`)),
    target.paused_until && !(target.hold === "paused" && target.hold_until) && flag(`Paused${until(target.paused_until)}`),
    target.warnings.map((name) => flag(visible([spaced(name), target.warning_details[name]].filter(Boolean).join(": ")))),
  ];
}

// The hold ends the reason, and gets a line of its own. Without the token there are only the names.
function reasons({ reason, verdict, cause, hold }) {
  const at = hold && reason ? reason.lastIndexOf(HELD) : -1;
  if (at >= 0) return [reason.slice(0, at), reason.slice(at + HELD.length)];
  return [reason || (cause && `${verdict} (${cause})`), hold && spaced(hold)];
}

function details(target) {
  const { last_probe: probe, traffic } = target;
  const verdict = ({ verdict, cause }) => (cause ? `${verdict} (${cause})` : verdict ?? "not yet probed");
  const lines = (texts) => texts.length && texts.map((text) => html("p", {}, visible(text)));
  const causes = Object.entries(traffic.causes).map(([cause, count]) => `${count} ${cause}`).join(", ");
  const models = Object.entries(target.models);
  return [
    ["Last probe", probe && `${verdict(target)} at ${clock(probe.time)}, in ${duration(probe.total_s ?? 0)}`],
    ["Reply", probe && (probe.text === null ? html("span", { class: "dim" }, "needs the token") : reply(probe.text))],
    ["Reasoning", probe?.reasoning && reply(probe.reasoning)],
    ["Detail", target.cause && probe.detail && !probe.findings.length && visible(probe.detail)],
    ["Findings", probe && findings(probe)],
    ["Advice", probe?.advice && visible(probe.advice)],
    ["Models", models.length > 1 && lines(models.map(([name, model]) => `${name}: ${verdict(model)}`))],
    ["Server", visible([target.server, target.server_version].filter(Boolean).join(" "))],
    ["Unit", target.unit && visible(target.unit)],
    ["Restarts", (target.unit || target.restarts > 0) && `${target.restarts} recent`],
    ["Turns", target.turns && `${target.turns} open`],
    ["Traffic", traffic.ok + traffic.unavailable &&
      `${traffic.ok} ok, ${traffic.unavailable} unavailable${causes && ` (${causes})`}`],
  ];
}

export function findings(probe) {
  const figure = (value) => (typeof value === "number" ? Number(value.toPrecision(3)) : "not finite");
  const items = (probe.findings ?? []).map(({ rule, detail, measured, threshold }) =>
    html("li", {}, visible(detail ?? ""), " ",
      html("span", { class: "dim" }, `${rule}: ${figure(measured)}, threshold ${figure(threshold)}`)));
  return items.length && html("ul", {}, items);
}
