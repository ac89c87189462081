// Calls to the inspector's server, and what this tab remembers when the page is reloaded.

const SILENCE_MS = 3000;
const PATIENCE_MS = 15000;

export async function call(path, options = {}) {
  const headers = { Authorization: `Bearer ${sessionStorage.getItem("token")}` };
  const response = await fetch(`api/${path}`, { ...options, headers });
  if (response.ok) return response;
  throw Object.assign(new Error((await response.json()).error), { status: response.status });
}

export async function get(path) {
  // A frozen proxy still accepts connections, so only the wait shows it.
  const watching = setTimeout(() => dispatchEvent(new Event("silence")), SILENCE_MS);
  const response = await call(path, { signal: AbortSignal.timeout(PATIENCE_MS) }).finally(() => clearTimeout(watching));
  return response.json();
}

export const recall = (name, otherwise) => JSON.parse(sessionStorage.getItem(name)) ?? otherwise;

export function remember(name, value) {
  try {
    sessionStorage.setItem(name, JSON.stringify(value));
  } catch {
    sessionStorage.removeItem(name); // It is too large, and an older value would be a wrong one.
  }
}
