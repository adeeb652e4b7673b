// Talking to probed. Paths are relative, so that the page works under a proxy's prefix.

const TIMEOUT_MS = 5000;
const KEY = "probed-token";

export const hasToken = () => Boolean(sessionStorage.getItem(KEY));

// Kept for this tab only. What a header cannot hold is no part of a token.
export function setToken(token) {
  sessionStorage.setItem(KEY, token.replace(/[^!-~]/g, "") || "?");
}

export async function get(path) {
  const headers = hasToken() ? { Authorization: `Bearer ${sessionStorage.getItem(KEY)}` } : {};
  const response = await fetch(path, { headers, signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (!response.ok) throw Object.assign(new Error(`HTTP ${response.status}`), { status: response.status });
  return response.json();
}
