// One incident: a row that opens to the evidence saved before the restart.

import { get } from "./api.js";
import { facts, fill, html } from "./dom.js";
import { findings } from "./target.js";
import { badge, clock, duration, reply, spaced, visible } from "./words.js";

const OUTCOMES = {
  pending: ["warn", "↻"],
  cured: ["good", "✓"],
  not_cured: ["bad", "✕"],
  asleep: ["calm", "z"],
  failed: ["bad", "✕"],
  stopped: ["calm", "□"],
  denied: ["bad", "■"],
};

export class IncidentRow {
  constructor() {
    this.summary = html("summary", {});
    this.facts = html("dl", {});
    this.node = html("details", { class: "incident" }, this.summary, html("div", { class: "body" }, this.facts));
    this.node.addEventListener("toggle", () => this.loadEvidence());
  }

  update(incident) {
    const changed = JSON.stringify(incident) !== JSON.stringify(this.incident);
    this.incident = incident;
    fill(this.summary,
      html("div", { class: "state" }, badge(OUTCOMES[incident.outcome], spaced(incident.outcome))),
      html("div", { class: "who" }, html("h3", {}, incident.target)),
      html("div", { class: "why" }, html("p", { class: "reason" }, visible(incident.reason ?? spaced(incident.cause ?? "")))),
      html("div", { class: "past dim" },
        `${incident.method}${incident.recover_s === null ? "" : `, back in ${duration(incident.recover_s)}`}`),
      html("time", { class: "figures dim", datetime: incident.time }, clock(incident.time)));
    if (changed) this.loadEvidence();
  }

  async loadEvidence() {
    if (!this.node.open) return;
    try {
      fill(this.facts, facts(details(await get(`incidents/${encodeURIComponent(this.incident.id)}`))));
    } catch (error) {
      fill(this.facts, facts([["Evidence", `could not be read: ${error.message}`]]));
    }
  }
}

const PROOFS = {
  right_server: "Right server",
  nobody_served: "Nobody served",
  not_our_doing: "Not probed's doing",
  not_on_purpose: "Not on purpose",
};

function details(incident) {
  const { probes = [], journal = [], kernel = [], proofs = {}, gpu, advice } = incident.evidence ?? {};
  const block = (text) => text && html("pre", { tabindex: 0 }, visible(text));
  return [
    ["Unit", visible(incident.unit)],
    ["Server", visible([incident.server, incident.server_version, incident.model].filter(Boolean).join(" "))],
    ["Outcome", visible(incident.outcome_detail ?? "")],
    ["Advice", visible(advice ?? "")],
    ...probes.map((probe) => [probe.time ? clock(probe.time) : "Probe", visible(probe.detail || probe.verdict)]),
    ["Last reply", probes.at(-1)?.text && reply(probes.at(-1).text)],
    ["Findings", probes.length && findings(probes.at(-1))],
    ...Object.entries(PROOFS).map(([key, label]) => [label, visible(proofs[key] ?? "")]),
    ["Journal", block(journal.join("\n"))],
    ["Kernel", block(kernel.join("\n"))],
    ["GPU", block(gpu)],
    ["Evidence", incident.evidence === null && "needs the token"],
    ["In full", html("code", {}, `probed incidents ${incident.id} --markdown`)],
  ];
}
