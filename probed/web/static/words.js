// How states, times and numbers read. Each state has a sign and a word as well as a colour.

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

export const look = ({ state, unexplained }) => (unexplained ? ["bad", STATES[state][1]] : STATES[state]);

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

export function reply(text) {
  if (text.trim()) return html("samp", {}, visible(text));
  return html("span", { class: "dim" }, text ? "only white space" : "no text");
}
