// The rows of past events: an outage, and an incident, which opens to the evidence saved before a restart.

import { Resource } from "./api.js";
import { facts, fill, html } from "./dom.js";
import { incidentFault, incidentGpus } from "./gpus.js";
import {
  badge, between, causeWords, clock, detector, duration, finding, holdWords, incidentLink, plural, readError, reply, serverError,
  spaced, verdictWords, visible, withCommands,
} from "./words.js";

const ENDINGS = {
  probed: "cured by probed",
  service_manager: "restarted by its service manager",
  operator: "ended by an operator",
  itself: "recovered without a restart",
  unknown: "probed did not see it end",
};

const STILL = { fault: "still down", planned: "still down, as planned", misconfigured: "still misconfigured" };

function ending({ kind, cause, ended_by: by }) {
  if (kind === "misconfigured") return "over";
  return cause === "drill" && by === "probed" ? "restarted by probed" : ENDINGS[by ?? "unknown"];
}

function appearance({ kind, ended }) {
  if (kind === "planned") return ["calm", "□"];
  if (kind === "misconfigured") return ["warn", "?"];
  return ended ? ["warn", "↓"] : ["bad", "✕"];
}

function began({ began, last_good: lastGood, kind }) {
  if (kind !== "fault") return clock(began);
  return lastGood ? `between the last good reply at ${clock(lastGood)} and the first failure at ${clock(began)}` : `at ${clock(began)} or earlier`;
}

function costWords(cost) {
  if (!cost) return "not known, since probed's proxy did not count them";
  const parts = [[cost.garbage, "met garbage"], [cost.waited, "waited"], [cost.spared, "went to the spare"], [cost.refused, "refused"]];
  const counts = parts.filter(([count]) => count).map(([count, words]) => `${count.toLocaleString("en")} ${words}`);
  return [`${cost.partial ? "at least " : ""}${plural(cost.requests, "request")}`, counts.join(", ")].filter(Boolean).join(": ");
}

export class OutageRow {
  constructor() {
    this.summary = html("summary", {});
    this.facts = html("dl", {});
    this.node = html("details", { class: "outage event-row" }, this.summary, html("div", { class: "body" }, this.facts));
  }

  update(outage) {
    const { cause, causes, ended, holds, incidents, cost, notice_s: noticeS, bad_replies: badReplies, restarts_failed: failed } = outage;
    const flag = (key, words) => html("p", { class: "flag", "data-key": key }, words);
    fill(this.summary,
      html("div", { class: "state" }, badge(appearance(outage), duration(outage.down_s))),
      html("div", { class: "who" }, html("h3", {}, outage.target), outage.planned && html("p", { class: "dim" }, "planned")),
      html("div", { class: "why" },
        html("p", { class: "reason" }, (causes?.length ? causes : [cause]).map(causeWords).join(", then ")),
        failed && flag("failed", `${plural(failed, "restart")} did not fix it`),
        holds.length && flag("hold", `Restart held: ${holds.map(holdWords).join("; ")}`),
        outage.unwatched_s >= 1 && html("p", { class: "dim" }, `Not counted: ${duration(outage.unwatched_s)} in which probed was not watching`),
        cost && html("p", { class: "cost dim" }, costWords(cost))),
      html("div", { class: "past" },
        ended ? html("p", {}, ending(outage)) : html("b", {}, STILL[outage.kind ?? "fault"]),
        incidents.length && html("p", { class: "link" }, incidentLink(incidents.at(-1)))),
      html("time", { class: "figures dim", datetime: outage.began }, clock(outage.began)));
    fill(this.facts, facts([
      ["Reason", outage.reason && withCommands(outage.reason)],
      ["Began", began(outage)],
      ["Noticed", outage.kind === "fault" && noticeS !== null && `after ${between(noticeS, outage.notice_max_s)}`],
      [outage.ended_by === "unknown" ? "Last seen" : "Ended", ended && clock(ended)],
      ["Requests", !cost && costWords(cost)],
      ["Bad replies", badReplies === null ? "not known, since no proxy or application reports them" : String(badReplies)],
      ["Model", outage.model && visible(outage.model)],
      ["Unit", outage.unit && visible(outage.unit)],
      ["Incidents", incidents.length && incidents.map((id) => html("p", {}, incidentLink(id, id)))],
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
      html("div", { class: "who" }, html("h3", {}, incident.target), drill && html("p", { class: "dim" }, "planned drill")),
      html("div", { class: "why" }, why && html("p", { class: "reason" }, withCommands(why))),
      html("div", { class: "past" },
        outage && html("p", {}, `${outage.planned ? "planned " : ""}outage of ${duration(outage.down_s)}${outage.ended ? "" : " so far"}`),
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

// Earlier releases stored an answer that is no sentence, and needs its question.
const CHECKS = {
  right_server: "Was it the right server?",
  nobody_served: "Was anyone being served?",
  not_our_doing: "Could the probe itself be at fault?",
  not_on_purpose: "Was it stopped or paused on purpose?",
};

function checks(proofs) {
  const sentences = Object.keys(CHECKS).filter((key) => proofs[key]).map((key) =>
    (proofs[key].endsWith(".") ? proofs[key] : `${CHECKS[key]} probed found: ${proofs[key]}.`));
  return sentences.length && html("ul", {}, sentences.map((sentence) => html("li", {}, withCommands(sentence))));
}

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
    ["Outcome", incident.outcome_detail && withCommands(incident.outcome_detail)],
    ["Probes", last && probes.map((probe) => html("p", {}, probe.time && `${clock(probe.time)}: `, verdictWords(probe)))],
    ["Last reply", last?.text && reply(last.text)],
    ["Finding", last && finding(last, last.cause, !CODED.test(incident.reason) ? incident.reason : null)],
    ["Checks before restarting", checks(proofs)],
    ["Journal", journal === null ? withCommands(`Hidden here, since it needs the token. To read it, run \`${command}\``) : block(journal?.join("\n"))],
    ["Kernel", block(kernel?.join("\n"))],
    ["GPU", gpus ? incidentGpus(gpus) : block(gpu)], // earlier releases kept nvidia-smi's text
    ["Evidence", incident.evidence === null && "needs the token"],
    ["Detector", last && detector(last)],
    ["In full", html("code", {}, command)],
    ["To post", html("code", {}, `${command} --markdown`)],
  ];
}

// The incident that the address names, as in /#incident=a1b2c3. The page opens it once, and keeps it listed.
export class LinkedIncident {
  // `followed` is called whenever a link is followed.
  constructor(changed, followed) {
    this.older = new Resource(changed);
    const follow = () => {
      this.#read();
      if (this.id) followed();
      changed();
    };
    this.#read();
    addEventListener("hashchange", follow);
    // A link to the address that the page is at already changes no hash.
    document.addEventListener("click", ({ target }) => location.hash && target.closest("a")?.href === location.href && follow());
  }

  #read() {
    this.id = new URLSearchParams(location.hash.slice(1)).get("incident");
    this.opened = false;
  }

  // The latest incidents, and after them the linked one if it is older.
  among(latest) {
    this.missing = Boolean(this.id && latest && !latest.some(({ id }) => id === this.id));
    if (!this.missing) return latest ?? [];
    this.older.load(`incidents/${encodeURIComponent(this.id)}`, EVIDENCE_AGE_MS);
    const found = this.older.value;
    if (found) this.id = found.id; // the link may give only its first letters
    return found?.id && !latest.some(({ id }) => id === found.id) ? [...latest, found] : latest;
  }

  note() {
    if (!this.missing) return null;
    if (this.older.error !== "HTTP 404") return readError("The linked incident", this.older);
    return html("p", { class: "unread" }, `Incident ${visible(this.id)} is not on record here. It may have expired, or be another box's.`);
  }

  // Opens its row in `list`, or else shows the note that says why there is none.
  open(list, noteNode) {
    if (this.opened || !this.id) return;
    const row = list.rows.get(this.id);
    if (!row && !(this.missing && this.older.error)) return;
    this.opened = true;
    if (row) row.node.open = true;
    list.focus(this.id);
    (row?.node ?? noteNode).scrollIntoView();
  }
}
