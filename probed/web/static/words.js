// The words for states, causes, findings, times and numbers. Each state has a sign and a word as well as a colour.

import { html } from "./dom.js";

// Worst first.
export const STATES = {
  gave_up: ["bad", "■"],
  unhealthy: ["bad", "✕"],
  restarting: ["warn", "↻"],
  misconfigured: ["warn", "?"],
  suspect: ["warn", "!"],
  starting: ["calm", "↑"],
  stopped: ["calm", "□"],
  busy: ["calm", "»"],
  asleep: ["calm", "z"],
  healthy: ["good", "✓"],
};

// Why a probe failed, in the daemon's own words, or why an outage began.
const CAUSES = {
  proxy_unresponsive: "its proxy did not respond",
  empty: "an empty reply",
  char_run: "one character over and over",
  loop: "a reply that loops",
  special_tokens: "special tokens in place of text",
  salad: "gibberish",
  nan: "NaN output (corrupt weights or a GPU fault)",
  wrong_answer: "wrong answers",
  server_error: "an error from the server",
  bad_body: "a malformed response",
  auth: "a rejected API key",
  not_found: "an unknown model or route",
  bad_request: "a rejected request",
  grammar: "broken structured output",
  not_a_model_server: "no model server at this URL",
  overloaded: "an overloaded server",
  loading: "a model that is still loading",
  refused: "no connection",
  reset: "a broken connection",
  crash_loop: "a crash loop",
  timeout: "no reply",
  stalled: "a reply that stalls",
  dns: "an unknown host name",
  tls: "a TLS failure",
  stopped: "stopped on purpose",
  drill: "a drill",
  misconfigured: "misconfigured, so probed could not check it",
  crash: "a crash",
  exit: "an unexpected stop",
  restart: "a restart for another target on the same unit",
  drift: "replies that differ from the baseline",
  cpu_fallback: "a fallback to the CPU",
  sampling_loop: "looping with its sampling settings",
  memory: "memory running out",
};

// These have no verb, since they describe both a hold that stands and one that is over.
const HOLDS = {
  cooldown: "too soon after the last restart",
  budget: "restart budget used up",
  turn: "waiting for a user's request to finish",
  paused: "paused by an operator",
  dry_run: "dry run, or probed would have restarted it",
  no_unit: "no unit to restart",
  denied: "no permission to restart",
  fleet: "waiting for another server's restart",
  proof: "not sure that a restart is safe",
  grace: "too soon after the server started",
  gpu: "a GPU fault that a restart cannot fix",
};

const WARNINGS = {
  drift: "Replies have changed",
  slow: "Slower than usual",
  cpu_fallback: "Running on the CPU",
  sampling_loop: "Loops with its sampling settings",
  starved: "Too busy to probe",
  spike: "Many bad replies to users",
  template: "Chat template problem",
  probe_reloads: "Seldom probed",
  load_failed: "A model failed to load",
  proxy_down: "Proxy not connected",
  proxy_unresponsive: "Proxy not responding",
  proxy_failing: "Requests through the proxy fail",
  memory: "Running out of memory",
  deep: "Fails the deep probe",
  tools: "Tool calls fail",
  cannot_restart: "probed cannot restart it",
  never_passed: "A model has never passed a probe",
  recurring: "Keeps needing restarts",
  corrupted_requests: "NaN in users' requests",
  gpu: "GPU fault",
};

export const isPlanned = (cause) => cause === "stopped" || cause === "drill";

// Grace excuses not answering, and never a wrong answer.
export const badReply = ({ state, verdict, cause }) =>
  ["starting", "suspect"].includes(state) && (verdict === "degenerate" || ["server_error", "bad_body"].includes(cause));

export const cutOff = ({ warnings }) => warnings?.includes("proxy_unresponsive");

export function appearance(target) {
  const [tone, sign] = STATES[target.state];
  if (target.unexplained || cutOff(target)) return ["bad", sign];
  return [target.drill ? "calm" : badReply(target) ? "warn" : tone, sign];
}

export const causeWords = (cause) => CAUSES[cause] ?? spaced(cause);
export const warningWords = (warning) => WARNINGS[warning] ?? spaced(warning);
export const holdWords = (hold) => HOLDS[hold] ?? spaced(hold);

export const spaced = (word) => word.replaceAll("_", " ");
export const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export function badge([tone, sign], label) {
  return html("span", { class: `badge ${tone}` }, html("b", { "aria-hidden": "true" }, sign), label);
}

export function duration(seconds) {
  if (seconds < 0.9995) return `${Math.round(Math.max(seconds, 0) * 1000)}ms`;
  if (seconds < 10) return `${Number(seconds.toFixed(1))}s`;
  const s = Math.round(seconds);
  const parts = [[s / 86400, "d"], [(s / 3600) % 24, "h"], [(s / 60) % 60, "m"], [s % 60, "s"]];
  const first = parts.findIndex(([count]) => count >= 1);
  const shown = parts.slice(first, first + 2).filter(([count]) => count >= 1);
  return shown.map(([count, unit]) => Math.floor(count) + unit).join(" ");
}

// A length of time of which only bounds are known. `most` is null if it has no upper one.
export function between(least, most) {
  if (most == null) return `${duration(least)} or more`;
  return duration(least) === duration(most) ? duration(most) : `${duration(least)} to ${duration(most)}`;
}

export const ago = (seconds) => (seconds < 1 ? "just now" : `${duration(Math.round(seconds))} ago`);
export const rate = (value) => `${Number(value.toPrecision(3)).toLocaleString("en")} tok/s`;

export function bytes(count) {
  const [size, unit] = count < 2 ** 30 ? [2 ** 20, "MiB"] : [2 ** 30, "GiB"];
  return `${Number((count / size).toPrecision(3))} ${unit}`;
}

// Rounded down as in `probed report`, so that only a perfect record reads 100%.
export const percent = (share) => `${Math.floor(share * 100000 + 1e-6) / 1000}%`;

// Times are in the browser's zone, which need not be that of the box and its logs.
const ZONE = new Intl.DateTimeFormat(undefined, { timeZoneName: "short" });
export const zone = (time) => ZONE.formatToParts(new Date(time)).find(({ type }) => type === "timeZoneName").value;

export function clock(time) {
  const date = new Date(time);
  const today = date.toDateString() === new Date().toDateString();
  const day = today ? "" : `${date.toLocaleDateString("en", { month: "short", day: "numeric" })} `;
  return `${day}${date.toLocaleTimeString("en-GB")} ${zone(date)}`;
}

// Control and direction characters show as their codes: in a broken reply they are the evidence.
export function visible(text) {
  const hidden = /(?![\n\t])[\p{Cc}\p{Cs}\p{Bidi_Control}\u200b\ufeff]/gu;
  return text.replace(hidden, (char) => `\\u${char.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

// A quotation runs to the last quote mark, since the quoted text may hold such marks itself.
const CODE_OR_QUOTE = /(`[^`]+`|".*"|(?<!\w)'[^']*'(?!\w))/s;

// One of probed's sentences, with what stands between backticks shown as code.
// What it quotes is left as it is, so that a model's words never look like a command.
export const withCommands = (text) =>
  visible(text).split(CODE_OR_QUOTE).map((part, index) => (index % 2 && part[0] === "`" ? html("code", {}, part.slice(1, -1)) : part));

export const incidentLink = (id, words = `Incident ${id}`) => html("a", { href: `#incident=${encodeURIComponent(id)}` }, words);

export const readError = (what, { error }) =>
  error && html("p", { class: "unread" }, `${what} could not be read (${error}). Trying again.`);

export function reply(text) {
  if (text.trim()) return html("samp", {}, visible(text));
  return html("span", { class: "dim" }, text ? "only white space" : "no text");
}

export const verdictWords = ({ verdict, cause }) => (cause ? causeWords(cause) : verdict ? "good reply" : "not yet probed");

// The first finding with the probe's cause, since the others describe the same fault.
const mainFinding = (probe, cause) => probe.findings?.find((each) => each.cause === (cause ?? ""));

// What was wrong with a reply, unless `reason` has said it already.
export function finding(probe, cause, reason) {
  const { detail } = mainFinding(probe, cause) ?? (cause ? probe : {});
  return detail && !reason?.includes(detail) && withCommands(detail);
}

export function detector(probe) {
  const found = mainFinding(probe, probe.cause);
  return found && `rule ${found.rule}${found.threshold === null ? "" : `, threshold ${Number(found.threshold.toPrecision(3))}`}`;
}

// The line is a server's own text, so nothing in it is shown as a command. Without the token it is null.
export function serverError({ summary, line }, command) {
  if (line === null) return withCommands(`${summary}; \`sudo probed ${command}\` shows the line from its log`);
  return [withCommands(summary), line && visible(`: ${line}`)];
}
