// The rows of past events: an outage, and an incident, which opens to the evidence saved before a restart.

import { Resource } from "./api.js";
import { facts, fill, html } from "./dom.js";
import { incidentFault, incidentGpus } from "./gpus.js";
import { badge, causeWords, clock, duration, finding, holdWords, readError, reply, serverError, spaced, verdictWords, visible, withCommands } from "./words.js";

const ENDINGS = {
  probed: "cured by probed",
  service_manager: "restarted by its service manager",
  operator: "ended by an operator",
  itself: "came right by itself",
  unknown: "nobody saw how it ended",
};
const ON_PURPOSE = new Set(["stopped", "drill"]);

export class OutageRow {
  constructor() {
    this.summary = html("summary", {});
    this.facts = html("dl", {});
    this.node = html("details", { class: "outage event-row" }, this.summary, html("div", { class: "body" }, this.facts));
  }

  update(outage) {
    const { cause, ended, holds, incidents, notice_s: noticeS, bad_replies: badReplies } = outage;
    const appearance = ON_PURPOSE.has(cause) ? ["calm", "□"] : ended ? ["warn", "↓"] : ["bad", "✕"];
    fill(this.summary,
      html("div", { class: "state" }, badge(appearance, duration(outage.down_s))),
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

const EVIDENCE_AGE_MS = 60000;
const METHODS = { restart: "restart", unload: "unload", escalate: "escalation" };
// Reasons that earlier releases stored begin with a verdict, and are not fit to show.
const CODED = /^(degenerate|httperror|unreachable)\b/;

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
    this.evidence = new Resource(() => this.drawEvidence());
    this.summary = html("summary", {});
    this.body = html("div", { class: "body" });
    this.node = html("details", { class: "incident event-row" }, this.summary, this.body);
    this.node.addEventListener("toggle", () => this.drawEvidence());
  }

  update(incident, { outages, textHidden }) {
    Object.assign(this, { incident, textHidden });
    const { cause, drill, reason, recover_s: recoverS } = incident;
    const method = METHODS[incident.method] ?? incident.method;
    const outage = outages.find(({ incidents }) => incidents.includes(incident.id));
    const why = reason && !(cause && CODED.test(reason)) ? reason : cause && causeWords(cause);
    fill(this.summary,
      html("div", { class: "state" }, badge(OUTCOMES[incident.outcome], spaced(incident.outcome))),
      html("div", { class: "who" }, html("h3", {}, incident.target), drill && html("p", { class: "dim" }, "a drill")),
      html("div", { class: "why" }, why && html("p", { class: "reason" }, visible(why))),
      html("div", { class: "past" },
        outage && html("p", {}, `outage of ${duration(outage.down_s)}${outage.ended ? "" : " so far"}`),
        html("p", { class: "dim" }, recoverS === null ? method : `good reply ${duration(recoverS)} after the ${method}`)),
      html("time", { class: "figures dim", datetime: incident.time }, clock(incident.time)));
    this.drawEvidence();
  }

  drawEvidence() {
    if (!this.node.open) return;
    const { evidence, incident } = this;
    evidence.load(`incidents/${encodeURIComponent(incident.id)}`, EVIDENCE_AGE_MS, JSON.stringify(incident) + this.textHidden);
    fill(this.body, readError("The evidence", evidence), evidence.value && html("dl", {}, facts(details(evidence.value))));
  }
}

const PROOFS = {
  right_server: "Right server",
  nobody_served: "Nobody served",
  not_our_doing: "Not probed's doing",
  not_on_purpose: "Not on purpose",
};

function details(incident) {
  const { probes = [], journal, kernel, proofs = {}, gpu, gpus, advice } = incident.evidence ?? {};
  const block = (text) => text && html("pre", { tabindex: 0 }, visible(text));
  const command = `sudo probed incidents ${incident.id}`;
  const [last, error] = [probes.at(-1), incident.server_error];
  const nextSteps = [error?.advice, !error?.advice?.includes(advice) && advice].filter(Boolean).join(" ");
  return [
    ["Error", error && serverError(error, `incidents ${incident.id}`)],
    ["GPU fault", incidentFault(gpus)],
    ["Advice", nextSteps && withCommands(nextSteps)],
    ["Unit", visible(incident.unit)],
    ["Server", visible([incident.server, incident.server_version, incident.model].filter(Boolean).join(" "))],
    ["Outcome", visible(incident.outcome_detail ?? "")],
    ["Probes", last && probes.map((probe) => html("p", {}, probe.time && `${clock(probe.time)}: `, verdictWords(probe)))],
    ["Last reply", last?.text && reply(last.text)],
    ["Finding", last && finding(last, last.cause, !CODED.test(incident.reason) ? incident.reason : null)],
    ...Object.entries(PROOFS).map(([key, label]) => [label, visible(proofs[key] ?? "")]),
    ["Journal", journal === null ? withCommands(`It may hold prompts and keys, so run \`${command}\``) : block(journal?.join("\n"))],
    ["Kernel", block(kernel?.join("\n"))],
    ["GPU", gpus ? incidentGpus(gpus) : block(gpu)], // earlier releases kept nvidia-smi's text
    ["Evidence", incident.evidence === null && "needs the token"],
    ["In full", html("code", {}, `${command} --markdown`)],
  ];
}
