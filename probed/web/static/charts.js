// The timeline and the two charts, from /history. All three share one time axis.

import { html, svg } from "./dom.js";
import { clock, percent, plural, spaced } from "./words.js";

const HEIGHT = 84;
const NO_FAULT = new Set(["starting", "busy", "asleep", "stopped", "misconfigured"]);

const startOf = (history, slot) => Date.parse(history.start) + slot * history.slot_s * 1000;
const across = (history, slot) => `${(100 * slot) / history.slots.length}%`;

function restartsIn(history, incidents) {
  return incidents
    .filter((incident) => incident.outcome !== "denied")
    .map((incident) => [(Date.parse(incident.time) - startOf(history, 0)) / 1000 / history.slot_s, incident])
    .filter(([slot]) => slot >= 0)
    .map(([slot, incident]) => [across(history, Math.min(slot, history.slots.length)), incident]);
}

// Height and shape tell the verdicts apart without colour. Each part is [y, height].
function shape(slot) {
  if (!slot) return ["none", [[29, 1]]];
  if (slot.verdict === "ok") return ["good", [[19, 11]]];
  if (NO_FAULT.has(slot.state)) return ["calm", [[26, 4]]];
  return ["bad", slot.verdict === "degenerate" ? [[9, 21]] : [[9, 9], [21, 9]]];
}

export function timeline(history, incidents) {
  const bars = history.slots.map((slot, index) => {
    const [tone, parts] = shape(slot);
    const what = slot ? `${slot.verdict}${slot.cause ? ` (${slot.cause})` : ""}, ${spaced(slot.state)}` : "no probe";
    const [x, width] = [across(history, index), across(history, 0.72)];
    return svg("g", { class: tone },
      svg("title", {}, `${clock(startOf(history, index))}: ${what}`),
      parts.map(([y, height]) => svg("rect", { x, y, width, height, rx: 0.5 })));
  });
  const marks = restartsIn(history, incidents).map(([x, incident]) =>
    svg("svg", { x, class: "restart" },
      svg("path", { d: "M-4.5 0h9L0 7z" },
        svg("title", {}, `${clock(incident.time)}: ${incident.method}, ${spaced(incident.outcome)}`))));
  const available = history.availability === null ? "no probes" : `${percent(history.availability)} available`;
  const label = `Verdicts over time: ${available}, ${plural(marks.length, "restart")}`;
  return svg("svg", { class: "timeline", height: 30, role: "img", "aria-label": label }, bars, marks);
}

// The line breaks where there was no good reply, rather than passing over the outage.
function trace(history, key, y) {
  let joined = false;
  return history.slots.map((slot, index) => {
    if (!slot || (slot.verdict !== "ok" && slot[key] === null)) joined = false;
    if (slot?.[key] == null) return "";
    const step = `${joined ? "L" : "M"}${index + 0.5} ${y(slot[key])}h0`;
    joined = true;
    return step;
  }).join("");
}

export function chart({ title, history, incidents, key, latest, baseline, format }) {
  const values = history.slots.map((slot) => slot?.[key]).filter((value) => value != null);
  const caption = html("figcaption", {}, title, html("b", {}, latest != null && format(latest)),
    baseline != null && html("span", { class: "baseline-key" }, `baseline ${format(baseline)}`));
  if (!values.length) return html("figure", {}, caption, html("p", { class: "blank" }, "Nothing measured in this span"));

  const top = Math.max(...values, baseline ?? 0) * 1.3 || 1;
  const y = (value) => (HEIGHT * (1 - value / top)).toFixed(1);
  const level = (name, value) => svg("line", { class: name, x1: 0, x2: "100%", y1: y(value), y2: y(value) });
  const range = `${format(Math.min(...values))} to ${format(Math.max(...values))}`;
  return html("figure", {}, caption,
    svg("svg", { class: "chart", height: HEIGHT, role: "img", "aria-label": `${title}: ${range}` },
      level("zero", 0),
      baseline != null && level("baseline", baseline),
      restartsIn(history, incidents).map(([x]) => svg("line", { class: "event", x1: x, x2: x, y1: 0, y2: HEIGHT })),
      svg("svg", { viewBox: `0 0 ${history.slots.length} ${HEIGHT}`, preserveAspectRatio: "none" },
        svg("path", { class: "trace", d: trace(history, key, y) }))),
    html("p", { class: "axis" },
      html("span", {}, clock(history.start)), html("span", {}, range), html("span", {}, "now")));
}
