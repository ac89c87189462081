// Calls to the inspector's server, and what this tab remembers when the page is reloaded.

export async function call(path, options = {}) {
  const headers = { Authorization: `Bearer ${sessionStorage.getItem("token")}` };
  const response = await fetch(`api/${path}`, { ...options, headers });
  if (response.ok) return response;
  throw Object.assign(new Error((await response.json()).error), { status: response.status });
}

export const get = async (path) => (await call(path, { signal: AbortSignal.timeout(15000) })).json();

export const recall = (name, otherwise) => JSON.parse(sessionStorage.getItem(name)) ?? otherwise;

export function remember(name, value) {
  try {
    sessionStorage.setItem(name, JSON.stringify(value));
  } catch {
    sessionStorage.removeItem(name); // It is too large, and an older value would be a wrong one.
  }
}
