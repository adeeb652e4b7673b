// Every box in one table, worst first. It is shown only when the config lists peers.

import { errorWords, get } from "./api.js";
import { byId, fill, html } from "./dom.js";
import { STATES, badge, clock, duration, plural, spaced, visible, withCommands } from "./words.js";

const AGE_MS = 1500;
const TRUSTED_MS = 30000; // an older table, as after a sleep, is no ground for an all-clear
const FOLLOW_UPS_MAX = 30; // while a box is still being asked; probed holds each for half a second
const ROWS_SHOWN = 12; // and always every row that is not well
const LOOKS = { attention: ["bad", "✕"], unknown: ["calm", "…"], watch: ["warn", "!"], well: ["good", "✓"] };
const BOX_STATES = {
  no_answer: "does not answer",
  unreadable: "gives an unreadable answer",
  stalled: "has stopped probing",
  stale: "sends an old status",
  gpu_fault: "has a GPU fault",
};

export class Boxes {
  #table = null;
  #error = null;
  #listed = false;
  #loading = false;
  #at = 0;
  #all = false;

  constructor(changed) {
    this.changed = changed;
    byId("boxes").addEventListener("click", (event) => {
      if (!event.target.closest("button")) return;
      this.#all = !this.#all;
      changed();
    });
  }

  // Words for the headline, if another box needs attention.
  trouble() {
    const rows = this.#others("attention");
    const hosts = [...new Set(rows.map((row) => row.host))];
    if (hosts.length > 1) return `${hosts.length} other boxes need attention`;
    if (rows.length !== 1) return rows.length && `${hosts[0]} needs attention`;
    return `${who(rows[0])} ${(!rows[0].target && BOX_STATES[rows[0].state]) || "needs attention"}`;
  }

  // Words for the headline, unless every other box is known to be well.
  doubt() {
    if (!this.#listed) return null;
    if (this.#error) return "The other boxes could not be asked";
    if (this.#old || this.#others("unknown").length) return "Waiting for other boxes to answer";
    const rows = this.#others("watch");
    return rows.length && (rows.length > 1 ? "Keep an eye on the other boxes" : `Keep an eye on ${who(rows[0])}`);
  }

  draw(status, offline, matches = () => true) {
    this.#listed = status.peers > 0;
    byId("boxes").hidden = !this.#listed;
    if (!this.#listed) return;
    if (!offline) this.#load();
    const all = this.#table?.rows ?? [];
    const rows = all.filter((row) => matches(`${row.host} ${row.target ?? ""}`, { state: row.state }));
    const few = rows.filter((row, index) => index < ROWS_SHOWN || row.level !== "well");
    const old = offline || this.#error || this.#old;
    const now = Date.parse(this.#table?.time);
    fill(byId("boxes"),
      html("div", { class: "bar" }, html("h2", {}, "Every box ",
        all.length && html("small", {}, `${plural(new Set(all.map((row) => row.host)).size, "host")}, worst first`))),
      this.#error && !offline && html("p", { class: "unread" }, `The other boxes could not be asked (${this.#error}). Trying again.`),
      html("div", { class: "list" }, rows.length
        ? html("table", {},
          html("thead", {}, html("tr", {}, ["Host", "Target", "State", "Since", "Why"].map((head) => html("th", { scope: "col" }, head)))),
          html("tbody", {}, (this.#all ? rows : few).map((row) => line(row, now, old))))
        : html("p", { class: "empty" }, all.length ? "No row matches the filter." : "Asking the other boxes…")),
      html("div", { class: "bar", "data-key": "below" },
        html("p", { class: "legend" }, `Open a host for its details. The rest of this page is about ${visible(status.host)}.`),
        few.length < rows.length && html("button", {}, this.#all ? "Show fewer" : `Show ${rows.length - few.length} more, all well`)));
  }

  get #old() {
    return !this.#table || Date.now() - this.#at > TRUSTED_MS;
  }

  #others(level) {
    return this.#listed && !this.#error && !this.#old ? this.#table.rows.filter((row) => row.url && row.level === level) : [];
  }

  // probed answers with what it has, so quick boxes are shown while slow ones are still being asked.
  async #load() {
    if (this.#loading || Math.abs(Date.now() - this.#at) < AGE_MS) return;
    this.#loading = true;
    try {
      for (let count = 0; count <= FOLLOW_UPS_MAX; count++) {
        await get("peers?wait=0").then(
          (table) => { [this.#table, this.#error] = [table, null]; },
          (error) => { this.#error = errorWords(error); });
        this.#at = Date.now();
        this.changed();
        if (!this.#others("unknown").length) break;
      }
    } finally {
      this.#loading = false;
    }
  }
}

const who = ({ host, target }) => (target ? `${target} on ${host}` : host);

function line(row, now, old) {
  const [tone, sign] = LOOKS[row.level];
  const usual = Object.hasOwn(STATES, row.state) && STATES[row.state];
  const look = usual && (usual[0] === tone || (row.level === "well" && usual[0] === "calm")) ? usual : [tone, sign];
  const host = /^https?:\/\//.test(row.url ?? "")
    ? html("a", { href: `${row.url}/`, rel: "noreferrer" }, visible(row.host))
    : [visible(row.host), html("span", { class: "dim" }, " (this box)")];
  const lasted = row.since && duration(Math.max(1, Math.round((now - Date.parse(row.since)) / 1000)));
  return html("tr", { "data-key": `${row.url} ${row.target ?? row.state}`, "data-tone": old ? "calm" : tone },
    html("th", { class: "box-host", scope: "row" }, host),
    html("td", { class: "box-target" }, row.target && visible(row.target)),
    html("td", { class: "box-state" }, old ? html("span", { class: "dim" }, `was ${spaced(row.state)}`) : badge(look, spaced(row.state).replace("gpu", "GPU"))),
    html("td", { class: "box-since dim", title: row.since ? clock(row.since) : "" }, lasted && `${lasted} ago`),
    html("td", { class: "box-why" }, withCommands(row.why[0].toUpperCase() + row.why.slice(1))));
}
