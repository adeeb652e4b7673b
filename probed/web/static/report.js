// One target's record over the report's range: a row of figures, which opens to a chart of each by day.

import { Resource } from "./api.js";
import { Chart, MEASURES } from "./charts.js";
import { fill, html, place } from "./dom.js";
import { badge, between, bytes, causeWords, clock, duration, isPlanned, percent, plural, readError } from "./words.js";

export const REPORT_AGE_MS = 60000;
const STEADY = 0.1; // a smaller change is noise

// `worse` is the sign of a change for the worse.
const FIGURES = {
  down_s: { title: "Time down", format: (value) => (value ? duration(value) : "none"), unit: (s) => (s > 3600 ? 3600 : s > 60 ? 60 : 1) },
  first_token_s: { ...MEASURES.first_token_s, worse: 1 },
  tokens_per_s: { ...MEASURES.tokens_per_s, worse: -1 },
  memory_bytes: { title: "Memory", format: bytes, unit: (count) => (count < 2 ** 30 ? 2 ** 20 : 2 ** 30), worse: 1 },
};
const TRENDS = { ...FIGURES, outages: { title: "Outages a day", format: (value) => Number(value.toPrecision(2)), worse: 1 } };

export const stillDown = (record) => record.ongoing === "fault";

export const worstFirst = (entries) =>
  entries.toSorted(([, a], [, b]) => stillDown(b) - stillDown(a) || Boolean(b.ongoing) - Boolean(a.ongoing) ||
    (a.availability ?? 2) - (b.availability ?? 2) || b.outages - a.outages);

// Summed from the targets, whose figures leave out stops on purpose and drills.
export function overall(range, until, records) {
  const [total, downS] = ["outages", "down_s"].map((key) => records.reduce((sum, [, record]) => sum + record[key], 0));
  const open = records.filter(([, record]) => stillDown(record)).length;
  return html("p", { class: "dim" },
    `In the last ${range}, as of ${clock(until)}: ${total ? plural(total, "outage") : "no outage on record"}`,
    downS && `, ${duration(downS)} down in all`, open && `, ${plural(open, "target")} still down`, ".");
}

export const availability = ({ availability: share, estimated }) => (share === null ? "unknown" : `${estimated ? "about " : ""}${percent(share)}`);

const ONGOING = {
  fault: [["bad", "✕"], "still down"],
  planned: [["calm", "□"], "planned stop"],
  misconfigured: [["warn", "?"], "misconfigured"],
};

function causeCounts({ causes }, planned) {
  const counts = Object.entries(causes).filter(([cause]) => cause !== "misconfigured" && isPlanned(cause) === planned)
    .sort(([, a], [, b]) => b - a);
  return counts.map(([cause, count]) => `${count} × ${causeWords(cause)}`).join(", ");
}

export class ReportRow {
  constructor(name) {
    this.name = name;
    this.own = new Resource(() => this.drawDays());
    this.charts = Object.entries(FIGURES).map(([key, figure]) => [key, new Chart(figure)]);
    this.summary = html("summary", {});
    this.days = html("div", { class: "charts" });
    this.node = html("details", { class: "record", "data-name": name }, this.summary, html("div", { class: "body" }, this.days));
    this.node.addEventListener("toggle", () => this.drawDays());
  }

  update(record, range) {
    Object.assign(this, { record, range });
    const stat = (value, label) => html("p", { class: "stat" }, html("b", {}, value), html("span", {}, label));
    const median = (least, most) => (least === null ? "–" : between(least, most));
    const count = (value) => value.toLocaleString("en");
    const [faults, planned] = [causeCounts(record, false), causeCounts(record, true)];
    const note = (key, ...words) => html("p", { class: "causes", "data-key": key }, words);
    const badReplies = record.bad_replies === null ? record.bad_replies_range?.map(count).join(" to ") : count(record.bad_replies);
    this.node.dataset.tone = ONGOING[record.ongoing]?.[0][0] ?? "";
    fill(this.summary,
      html("div", { class: "who" }, html("h3", {}, this.name),
        record.ongoing && badge(...ONGOING[record.ongoing]),
        record.removed && html("p", { class: "removed dim" }, "no longer in the config"),
        record.watched_s > 0 && html("p", { class: "dim" }, `watched ${duration(record.watched_s)}`)),
      html("div", { class: "stats" },
        stat(availability(record), "available"),
        stat(record.down_s || record.watched_s ? FIGURES.down_s.format(record.down_s) : "unknown", "time down"),
        stat(count(record.outages), record.outages === 1 ? "outage" : "outages"),
        stat(median(record.notice_s, record.notice_max_s), "median to notice"),
        stat(median(record.cure_s, record.cure_max_s), "median to cure"),
        stat(badReplies ?? "unknown", "bad replies"),
        record.misconfigured_s && note("misconfigured", `Misconfigured for ${duration(record.misconfigured_s)}, which counts as neither up nor down`),
        faults && note("faults", faults, record.longest_s && `. Longest: ${duration(record.longest_s)}`),
        planned && note("planned", `Planned, and not counted: ${planned}`)),
      html("div", { class: "trends" }, trends(record.trend)));
    this.drawDays();
  }

  // The report of a large fleet leaves out the days, so an open row asks for its own.
  drawDays() {
    if (!this.node.open) return;
    let { days } = this.record;
    if (!days.length) {
      this.own.load(`report?since=${this.range}&limit=1&target=${encodeURIComponent(this.name)}`, REPORT_AGE_MS);
      days = this.own.value?.targets[this.name]?.days;
    }
    if (!days?.length) {
      return fill(this.days, readError("The days", this.own) || html("p", { class: "dim" }, this.own.value ? "No day on record." : "Reading…"));
    }
    const byDate = new Map(days.map((day) => [Date.parse(day.date), day]));
    const dates = everyDay(Date.parse(days[0].date), Date.parse(days.at(-1).date));
    const when = (at) => new Date(dates[at]).toLocaleDateString("en", { month: "short", day: "numeric", timeZone: "UTC" });
    const scale = { when: (at) => `${when(at)} (UTC)`, times: [when(0), when(dates.length - 1)] };
    for (const [key, chart] of this.charts) chart.show(dates.map((date) => byDate.get(date)?.[key] ?? null), scale);
    place(this.days, this.charts.map(([, chart]) => chart.node));
  }
}

// A day without a record keeps its place on the axis.
function everyDay(first, last) {
  const dayMs = 86400000;
  return Array.from({ length: (last - first) / dayMs + 1 }, (_, index) => first + index * dayMs);
}

function trends(trend) {
  const known = Object.entries(TRENDS).filter(([key]) => trend[key] && (trend[key].before || trend[key].after));
  if (!known.length) return "Too few days for a trend";
  return known.map(([key, { title, format, worse }]) => {
    const { before, after } = trend[key];
    if (Math.abs(after - before) <= STEADY * before) return html("p", {}, `${title} steady at ${format(after)}`);
    const bad = (after - before) * worse > 0;
    return html("p", { class: bad ? "worse" : "better" }, `${title} ${format(before)} → ${format(after)}, ${bad ? "worse" : "better"}`);
  });
}
