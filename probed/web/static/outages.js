// One outage, from its first failure to its cure: a row that opens to how it went.

import { facts, fill, html } from "./dom.js";
import { badge, causeWords, clock, duration, holdWords, visible } from "./words.js";

const ENDINGS = {
  probed: "cured by probed",
  service_manager: "restarted by its service manager",
  operator: "ended by an operator",
  itself: "came right by itself",
  unknown: "nobody saw how it ended",
};
const MEANT = new Set(["stopped", "drill"]);

export class OutageRow {
  constructor() {
    this.summary = html("summary", {});
    this.facts = html("dl", {});
    this.node = html("details", { class: "outage event-row" }, this.summary, html("div", { class: "body" }, this.facts));
  }

  update(outage) {
    const { cause, ended, holds, incidents, notice_s: noticeS, bad_replies: badReplies } = outage;
    const look = MEANT.has(cause) ? ["calm", "□"] : ended ? ["warn", "↓"] : ["bad", "✕"];
    fill(this.summary,
      html("div", { class: "state" }, badge(look, duration(outage.down_s))),
      html("div", { class: "who" }, html("h3", {}, outage.target)),
      html("div", { class: "why" },
        html("p", { class: "reason" }, causeWords(cause)),
        holds.length && html("p", { class: "flag" }, `Restart held: ${holds.map(holdWords).join("; ")}`)),
      html("div", { class: "past" }, ended ? html("p", {}, ENDINGS[outage.ended_by ?? "unknown"]) : html("b", {}, "not over yet")),
      html("time", { class: "figures dim", datetime: outage.began }, clock(outage.began)));
    fill(this.facts, facts([
      ["Reason", outage.reason && visible(outage.reason)],
      ["Began", clock(outage.began)],
      ["Noticed", noticeS !== null && (noticeS ? `after ${duration(noticeS)}` : "at once")],
      ["Ended", ended && clock(ended)],
      ["Bad replies", badReplies === null ? "not known, as no proxy or application reports them" : String(badReplies)],
      ["Model", outage.model && visible(outage.model)],
      ["Unit", outage.unit && visible(outage.unit)],
      ["Incidents", incidents.length && incidents.map((id) => html("p", {}, html("code", {}, `sudo probed incidents ${id}`)))],
    ]));
  }
}
