// The page's two controls: a list that shows its rows a few at a time, and a choice of range.

import { byId, fill, html, inUse, place, selected } from "./dom.js";

export class RowList {
  rows = new Map();

  constructor(id, step, changed) {
    Object.assign(this, { node: byId(id), more: byId(`more-${id}`), step, limit: step });
    // The click that ends a selection is not meant to open or close its row.
    this.node.addEventListener("click", (event) => {
      const summary = event.target.closest("summary");
      if (event.detail && summary && selected(summary)) event.preventDefault();
    });
    this.more.addEventListener("click", () => {
      this.limit += step;
      changed();
    });
  }

  rewind() {
    this.limit = this.step;
  }

  // `entries` are [key, data]. A row that is being read stays, even if it sinks past the limit.
  draw(entries, { make, context, whenEmpty }) {
    const shown = entries.filter(([key], index) => index < this.limit || (this.rows.has(key) && inUse(this.rows.get(key).node)));
    this.rows = new Map(shown.map(([key, data], index) => {
      const row = this.rows.get(key) ?? make(key, data, index);
      row.update(data, context);
      return [key, row];
    }));
    if (shown.length) place(this.node, [...this.rows.values()].map((row) => row.node));
    else fill(this.node, html("p", { class: "empty" }, whenEmpty));
    this.more.hidden = shown.length === entries.length;
    fill(this.more, `Show more (${shown.length} of ${entries.length} shown)`);
  }
}

// A group of buttons, of which one is pressed. The tab remembers which.
export class Choice {
  constructor(id, usual, changed) {
    const buttons = [...byId(id).children];
    const choose = (value) => {
      this.value = buttons.some((button) => button.value === value) ? value : usual;
      sessionStorage.setItem(`probed-${id}`, this.value);
      for (const button of buttons) button.ariaPressed = String(button.value === this.value);
    };
    choose(sessionStorage.getItem(`probed-${id}`));
    for (const button of buttons) {
      button.addEventListener("click", () => {
        choose(button.value);
        changed();
      });
    }
  }
}
