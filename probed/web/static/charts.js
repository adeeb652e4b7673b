// The timeline of verdicts, and line charts of any figure over time.

import { fill, html, place, svg } from "./dom.js";
import { badReply, causeWords, clock, duration, isPlanned, plural, rate, spaced, zone } from "./words.js";

const HEIGHT = 84;
const DOTS_MAX = 31;
const NO_FAULT = new Set(["starting", "busy", "asleep", "stopped", "misconfigured"]);

const STEPS = { ArrowLeft: -1, ArrowDown: -1, ArrowRight: 1, ArrowUp: 1, PageDown: -10, PageUp: 10, Home: -Infinity, End: Infinity };

const across = (slot, count) => `${(100 * slot) / count}%`;

// A picture of equal slots of time, with an axis. A pointer, a finger or the arrow keys read out one slot.
export class Plot {
  cursor = null;

  constructor(classes = "") {
    const node = html("div", { class: `plot ${classes}`, tabindex: 0, role: "slider", "aria-valuemin": 0 });
    const point = ({ clientX }) => {
      const { left, width } = node.getBoundingClientRect();
      this.move(Math.floor(((clientX - left) / width) * this.content.count));
    };
    node.addEventListener("pointerdown", point);
    node.addEventListener("pointermove", point);
    // A finger leaves as soon as it lifts, so its reading stays until the focus goes.
    node.addEventListener("pointerleave", ({ pointerType }) => pointerType === "mouse" ? this.move(null) : node.focus({ preventScroll: true }));
    node.addEventListener("click", (event) => event.preventDefault()); // or the row around it would open
    node.addEventListener("focus", () => this.move(this.cursor ?? Infinity));
    node.addEventListener("blur", () => this.move(null));
    node.addEventListener("keydown", (event) => {
      if (!(event.key in STEPS) || event.altKey || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      this.move((this.cursor ?? this.content.count - 1) + STEPS[event.key]);
    });
    this.node = node;
  }

  // `shapes()` draws the slots, `describe(slot)` says one in words, and `times` label the axis.
  show(content) {
    this.content = content;
    this.move(this.cursor);
  }

  move(slot) {
    const { label, kind, height, count, shapes, describe, times } = this.content;
    this.cursor = slot === null ? null : Math.max(0, Math.min(slot, count - 1));
    const [reading, at] = [this.cursor !== null, this.cursor ?? count - 1];
    const x = across(at + 0.5, count);
    Object.assign(this.node, { ariaLabel: label, ariaValueMax: count - 1, ariaValueNow: at, ariaValueText: describe(at) });
    fill(this.node,
      svg("svg", { class: kind, height, "aria-hidden": "true" },
        shapes(), reading && svg("line", { class: "cursor", x1: x, x2: x, y1: 0, y2: height })),
      reading
        ? html("p", { class: "readout" }, describe(at))
        : html("p", { class: "axis" }, times.map((time) => html("span", {}, time))));
  }
}

// Where the slots of a /history lie in time, and which restarts and planned outages fell in them.
export function timeScale(history, incidents, outages) {
  const count = history.slots.length;
  const startOf = (slot) => Date.parse(history.start) + slot * history.slot_s * 1000;
  const slotOf = (time) => Math.min((Date.parse(time) - startOf(0)) / 1000 / history.slot_s, count - 0.01);
  const done = incidents.filter(({ outcome, time }) => outcome !== "denied" && slotOf(time) >= 0);
  const minute = (slot) => new Date(startOf(slot)).toLocaleTimeString("en-GB", { timeStyle: "short" });
  const day = new Date(startOf(0)).toLocaleDateString("en", { month: "short", day: "numeric" });
  const today = new Date(startOf(0)).toDateString() === new Date().toDateString();
  return {
    restarts: done.map(({ time }) => slotOf(time)),
    restartIn: (slot) => done.find(({ time }) => Math.floor(slotOf(time)) === slot),
    planned(slot) {
      const during = outages.filter(({ began, ended }) => Date.parse(began) < startOf(slot + 1) && (!ended || Date.parse(ended) >= startOf(slot)));
      return during.length > 0 && during.every(({ cause }) => isPlanned(cause));
    },
    when: (slot) => clock(startOf(slot)),
    times: [today ? minute(0) : `${day} ${minute(0)}`, minute(count / 2), `${minute(count)} ${zone(startOf(count))}`],
  };
}

// Height and shape tell the verdicts apart without colour. Each part is [y, height].
function shape(slot, planned) {
  if (!slot) return ["none", [[29, 1]]];
  if (slot.verdict === "ok") return ["good", [[19, 11]]];
  if ((NO_FAULT.has(slot.state) && !badReply(slot)) || (planned && slot.state === "restarting")) return ["calm", [[26, 4]]];
  return ["bad", slot.verdict === "degenerate" ? [[9, 21]] : [[9, 9], [21, 9]]];
}

function slotWords(slot) {
  if (!slot) return "no probe";
  if (!slot.cause) return "good reply";
  return causeWords(slot.cause) + (NO_FAULT.has(slot.state) ? `, ${spaced(slot.state)}` : "");
}

export function timeline({ slots }, { restarts, restartIn, planned, when, times }) {
  const count = slots.length;
  const bar = (slot, index) => {
    const [tone, parts] = shape(slot, planned(index));
    const [x, width] = [across(index + 0.14, count), across(0.72, count)];
    return svg("g", { class: tone, "data-key": index }, parts.map(([y, height]) => svg("rect", { x, y, width, height, rx: 0.5 })));
  };
  const mark = (slot) => svg("svg", { x: across(slot, count), class: "restart" }, svg("path", { d: "M-4.5 0h9L0 7z" }));
  const remark = (at) => {
    const restart = restartIn(at);
    if (restart) return restart.drill ? ", planned restart (a drill)" : ", restart";
    return slots[at]?.cause && planned(at) ? ", planned" : "";
  };
  return {
    kind: "timeline", height: 30, count, times,
    label: `Verdicts over time, with ${plural(restarts.length, "restart")}`,
    shapes: () => [slots.map(bar), restarts.map(mark)],
    describe: (at) => `${when(at)}: ${slotWords(slots[at])}${remark(at)}`,
  };
}

// The least round number, in `unit`, that is above `value` and has a round half.
function ceiling(value, unit) {
  const power = 10 ** Math.floor(Math.log10(value / unit || 1));
  return [1, 2, 3, 4, 6, 8, 10, 12].map((step) => step * power * unit).find((top) => top > value * 1.05);
}

export class Chart {
  // `unit(value)` is what the scale counts in, and `tick` writes its marks.
  constructor({ title, format, tick = format, unit = () => 1 }) {
    Object.assign(this, { title, format, tick, unit, plot: new Plot("scaled"), caption: html("figcaption", {}) });
    this.blank = html("p", { class: "blank" }, "Nothing measured in this span");
    this.node = html("figure", {});
  }

  // The line breaks where `broken(slot)`, rather than passing over an outage.
  show(values, { restarts = [], when, times }, { latest, baseline, broken = (slot) => values[slot] === null } = {}) {
    const { title, format } = this;
    const measured = values.filter((value) => value !== null);
    fill(this.caption, title, html("b", {}, latest != null && format(latest)),
      baseline != null && html("span", { class: "baseline-key" }, `baseline ${format(baseline)}`));
    place(this.node, [this.caption, measured.length ? this.plot.node : this.blank]);
    if (!measured.length) return;

    const count = values.length;
    const most = Math.max(...measured, baseline ?? 0);
    const top = ceiling(most, this.unit(most));
    const y = (value) => (HEIGHT * (1 - value / top)).toFixed(1);
    const line = (value, attributes) => svg("line", { ...attributes, x1: 0, x2: "100%", y1: y(value), y2: y(value) });
    const level = (value) => svg("g", { class: "level" }, line(value), svg("text", { x: -6, y: y(value) }, value ? this.tick(value) : "0"));
    this.plot.show({
      kind: "chart", height: HEIGHT, count, times,
      label: `${title}: ${format(Math.min(...measured))} to ${format(Math.max(...measured))}`,
      describe: (at) => `${when(at)}: ${values[at] === null ? "not measured" : format(values[at])}`,
      shapes: () => [
        [0, top / 2, top].map(level),
        baseline != null && line(baseline, { class: "baseline" }),
        restarts.map((slot) => across(slot, count)).map((x) => svg("line", { class: "event", x1: x, x2: x, y1: 0, y2: HEIGHT })),
        svg("svg", { viewBox: `0 0 ${count} ${HEIGHT}`, preserveAspectRatio: "none" },
          svg("path", { class: "trace", d: trace(values, broken, y) })),
        count <= DOTS_MAX && values.map((value, at) =>
          value !== null && svg("circle", { class: "dot", cx: across(at + 0.5, count), cy: y(value), r: 2.5 })),
      ],
    });
  }
}

function trace(values, broken, y) {
  let joined = false;
  return values.map((value, slot) => {
    if (broken(slot)) joined = false;
    if (value === null) return "";
    const step = `${joined ? "L" : "M"}${slot + 0.5} ${y(value)}h0`;
    joined = true;
    return step;
  }).join("");
}

export const MEASURES = {
  first_token_s: { title: "First token", format: duration },
  tokens_per_s: { title: "Speed", format: rate, tick: (value) => `${Number(value.toPrecision(3))}/s` },
};
