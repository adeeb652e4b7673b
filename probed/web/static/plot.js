// A picture of equal slots of time, with an axis. A pointer, a finger or the arrow keys read out one slot.

import { fill, html, svg } from "./dom.js";

const STEPS = { ArrowLeft: -1, ArrowDown: -1, ArrowRight: 1, ArrowUp: 1, PageDown: -10, PageUp: 10, Home: -Infinity, End: Infinity };

export const across = (slot, count) => `${(100 * slot) / count}%`;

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
