// What a probe found, in plain words and once.

import { html } from "./dom.js";
import { causeWords, visible } from "./words.js";

export const verdictWords = ({ verdict, cause }) => (cause ? causeWords(cause) : verdict ? "good reply" : "not yet probed");

// Several rules fire on one fault. The first that names the cause stands for them all.
// What the `reason` on show has said is not said again.
export function finding(probe, cause, reason) {
  const found = probe.findings?.find((each) => each.cause === (cause ?? ""));
  if (!found) return cause && probe.detail && !reason?.includes(probe.detail) && visible(probe.detail);
  const threshold = found.threshold === null ? "" : `, threshold ${Number(found.threshold.toPrecision(3))}`;
  const rule = `rule ${found.rule}${threshold}`;
  if (!found.detail || reason?.includes(found.detail)) return rule;
  return [`${visible(found.detail)} `, html("span", { class: "dim" }, `(${rule})`)];
}

// A sentence without its quotation of the reply, for where the reply stands beside it.
export function withoutQuote(sentence, text) {
  const gist = (words) => words.replace(/\\[nrt]|[\s\\…]/g, "").slice(0, 8);
  return sentence.replace(/:? "(.+?)"(?=$| \(\d|; )/g, (all, quoted) => (gist(quoted) === gist(text) ? "" : all));
}
