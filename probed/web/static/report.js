// One target's record over the report's range: a row of figures, which opens to a chart of each by day.

import { Resource } from "./api.js";
import { Chart, MEASURES } from "./charts.js";
import { fill, html, place } from "./dom.js";
import { bytes, causeWords, clock, duration, percent, plural, readError } from "./words.js";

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

export const worstFirst = (entries) =>
  entries.toSorted(([, a], [, b]) => (a.availability ?? 2) - (b.availability ?? 2) || b.outages - a.outages);

// Summed from the targets, whose figures leave out stops on purpose and drills.
export function overall({ targets, since, until }) {
  const [total, downS] = ["outages", "down_s"].map((key) => Object.values(targets).reduce((sum, target) => sum + target[key], 0));
  return html("p", { class: "dim" },
    `${total ? plural(total, "outage") : "No outage"}${downS ? `, ${duration(downS)} down in all,` : ""}`,
    ` from ${clock(since)} to ${clock(until)}.`, total && " Times to notice and to cure are medians.");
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
    const stat = (value, format, label) => html("p", { class: "stat" }, html("b", {}, value === null ? "–" : format(value)), html("span", {}, label));
    const count = (value) => value.toLocaleString("en");
    const causes = Object.entries(record.causes).sort(([, a], [, b]) => b - a).map(([cause, n]) => `${n} × ${causeWords(cause)}`);
    fill(this.summary,
      html("div", { class: "who" }, html("h3", {}, this.name), record.watched_s > 0 && html("p", { class: "dim" }, `watched ${duration(record.watched_s)}`)),
      html("div", { class: "stats" },
        stat(record.availability, percent, "available"),
        stat(record.outages, count, record.outages === 1 ? "outage" : "outages"),
        stat(record.notice_s, duration, "to notice"),
        stat(record.cure_s, duration, "to cure"),
        stat(record.bad_replies ?? "unknown", count, "bad replies"),
        causes.length && html("p", { class: "causes" }, causes.join(", "), record.longest_s && `. Longest: ${duration(record.longest_s)}`)),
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
