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
  empty: "an empty reply",
  char_run: "one character over and over",
  loop: "a reply that loops",
  special_tokens: "special tokens in place of text",
  salad: "gibberish",
  nan: "broken arithmetic in the model",
  wrong_answer: "wrong answers",
  server_error: "an error from the server",
  bad_body: "an unreadable answer",
  auth: "a refused key",
  not_found: "an unknown model or route",
  bad_request: "a rejected request",
  grammar: "a failed grammar",
  not_a_model_server: "an answer from something else",
  overloaded: "a request turned away",
  loading: "a model that is still loading",
  refused: "no connection",
  reset: "a broken connection",
  crash_loop: "crash after crash",
  timeout: "no reply",
  stalled: "a reply that stalls",
  dns: "an unknown host name",
  tls: "a TLS failure",
  stopped: "stopped on purpose",
  exit: "stopped, and nobody asked",
  drift: "replies drifted",
  cpu_fallback: "fell back to the CPU",
  sampling_loop: "loops with its own settings",
  memory: "memory running out",
};

const HOLDS = {
  cooldown: "the last restart was too recent",
  budget: "the restart budget was spent",
  turn: "a user's turn was running",
  paused: "an operator paused it",
  dry_run: "dry run, or probed would have restarted it",
  no_unit: "no unit to restart",
  denied: "the restart was not allowed",
  fleet: "other restarts came first",
  proof: "no proof that nobody was being served",
  grace: "the server had only just started",
  gpu: "the GPU's driver says that no restart can help",
};

// Grace excuses not answering, and never a wrong answer.
export const badReply = ({ state, verdict, cause }) =>
  ["starting", "suspect"].includes(state) && (verdict === "degenerate" || ["server_error", "bad_body"].includes(cause));

export const cutOff = ({ warnings }) => warnings?.includes("proxy_unresponsive");

export function appearance(target) {
  const [tone, sign] = STATES[target.state];
  return [target.unexplained || cutOff(target) ? "bad" : badReply(target) ? "warn" : tone, sign];
}

export const causeWords = (cause) => CAUSES[cause] ?? spaced(cause);
export const warningWords = (warning) => (warning === "gpu" ? "GPU fault" : spaced(warning));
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

export const ago = (seconds) => (seconds < 1 ? "just now" : `${duration(Math.round(seconds))} ago`);
export const rate = (value) => `${Number(value.toPrecision(3)).toLocaleString("en")} tok/s`;

export function bytes(count) {
  const [size, unit] = count < 2 ** 30 ? [2 ** 20, "MiB"] : [2 ** 30, "GiB"];
  return `${Number((count / size).toPrecision(3))} ${unit}`;
}

// Rounded down, so that only a perfect record reads 100%.
export const percent = (share) => `${Math.floor(share * 10000 + 1e-6) / 100}%`;

export function clock(time) {
  const date = new Date(time);
  const today = date.toDateString() === new Date().toDateString();
  const day = today ? "" : `${date.toLocaleDateString("en", { month: "short", day: "numeric" })} `;
  return day + date.toLocaleTimeString("en-GB");
}

// Control and direction characters show as their codes: in a broken reply they are the evidence.
export function visible(text) {
  const hidden = /(?![\n\t])[\p{Cc}\p{Cs}\p{Bidi_Control}\u200b\ufeff]/gu;
  return text.replace(hidden, (char) => `\\u${char.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

// One of probed's sentences, with what stands between backticks shown as code.
export const withCommands = (text) =>
  visible(text).split(/`([^`]+)`/).map((part, index) => (index % 2 ? html("code", {}, part) : part));

export const readError = (what, { error }) =>
  error && html("p", { class: "unread" }, `${what} could not be read (${error}). Trying again.`);

export function reply(text) {
  if (text.trim()) return html("samp", {}, visible(text));
  return html("span", { class: "dim" }, text ? "only white space" : "no text");
}

export const verdictWords = ({ verdict, cause }) => (cause ? causeWords(cause) : verdict ? "good reply" : "not yet probed");

// The first finding with the probe's cause, since the others describe the same fault.
// It leaves out a detail that `reason` already shows.
export function finding(probe, cause, reason) {
  const found = probe.findings?.find((each) => each.cause === (cause ?? ""));
  if (!found) return cause && probe.detail && !reason?.includes(probe.detail) && visible(probe.detail);
  const threshold = found.threshold === null ? "" : `, threshold ${Number(found.threshold.toPrecision(3))}`;
  const rule = `rule ${found.rule}${threshold}`;
  if (!found.detail || reason?.includes(found.detail)) return rule;
  return [`${visible(found.detail)} `, html("span", { class: "dim" }, `(${rule})`)];
}

// The line is a server's own text, so nothing in it is shown as a command. Without the token it is null.
export function serverError({ summary, line }, command) {
  if (line === null) return withCommands(`${summary}; \`sudo probed ${command}\` shows the line from its log`);
  return visible(line ? `${summary}: ${line}` : summary);
}
