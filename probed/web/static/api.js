// Talking to probed. Paths are relative, so that the page works under a proxy's prefix.

const TIMEOUT_MS = 5000;
const STORE_TIMEOUT_MS = 15000;
const RETRY_MS = [1000, 30000]; // doubles from the first to the second
const REST_PER_READ = 5; // a path that keeps changing takes at most a sixth of the time
const KEY = "probed-token";

export const hasToken = () => Boolean(sessionStorage.getItem(KEY));

// Kept for this tab only. Characters that a header cannot hold are dropped.
export function setToken(token) {
  sessionStorage.setItem(KEY, token.replace(/[^!-~]/g, "") || "?");
}

export async function get(path, timeoutMs = TIMEOUT_MS) {
  const headers = hasToken() ? { Authorization: `Bearer ${sessionStorage.getItem(KEY)}` } : {};
  const response = await fetch(path, { headers, signal: AbortSignal.timeout(timeoutMs) });
  if (!response.ok) throw Object.assign(new Error(`HTTP ${response.status}`), { status: response.status });
  return response.json();
}

export function errorWords(error) {
  if (error.status) return error.message;
  return { TimeoutError: "it timed out", SyntaxError: "not JSON" }[error.name] ?? "no connection";
}

// The latest response from one path. A new path clears it, and a failure sets `error`, never an empty value.
export class Resource {
  value = null;
  error = null;
  #failures = 0;
  #dueAt = 0;
  #restUntil = 0;

  constructor(changed) {
    this.changed = changed;
  }

  // Called at every draw. It fetches when the path or `version` is new, the answer is old, or a retry is due.
  async load(path, maxAgeMs, version) {
    const began = performance.now();
    if (path !== this.path) Object.assign(this, { path, value: null, error: null });
    else if (this.pending || began < this.#restUntil || (version === this.version && began < this.#dueAt)) return;
    const pending = get(path, STORE_TIMEOUT_MS);
    Object.assign(this, { pending, version });
    const result = await pending.then((value) => ({ value, error: null }), (error) => ({ error: errorWords(error) }));
    if (pending !== this.pending) return;
    Object.assign(this, result, { pending: null });
    const waitMs = result.error ? Math.min(RETRY_MS[0] * 2 ** this.#failures, RETRY_MS[1]) : maxAgeMs;
    this.#failures = result.error ? this.#failures + 1 : 0;
    const now = performance.now();
    this.#dueAt = now + waitMs;
    this.#restUntil = result.error ? 0 : now + Math.min((now - began) * REST_PER_READ, RETRY_MS[1]);
    this.changed();
  }
}
