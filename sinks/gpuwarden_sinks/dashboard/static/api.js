// Calls the server's API. Addresses are relative, so that a proxy may serve it under any path.

const TOKEN_KEY = "gpuwarden-token";
const TIMEOUT_MS = 20_000;
const SLOW_DATA_MS = 60_000;
// Under the page's own policy, no-referrer, a browser may name no origin, and the server checks it.
const FETCH_OPTIONS = { cache: "no-store", referrerPolicy: "same-origin" };
/** The server keeps no more reclaims or log entries than this. */
export const LOG_LENGTH_MAX = 2000;

export class Unreachable extends Error {}
export class Unauthorized extends Error {}
export class Refused extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** Return a sentence about a failed call. Any other error is a bug, and goes to the console too. */
export function problem(error) {
  if (error instanceof Refused) return error.message;
  if (error instanceof Unauthorized) return "The server refused that token.";
  if (error instanceof Unreachable) return "The server did not answer. Check what the page shows before you try again.";
  reportError(error);
  return "The dashboard failed. The browser's console has the details.";
}

export const token = {
  get: () => sessionStorage.getItem(TOKEN_KEY) ?? localStorage.getItem(TOKEN_KEY),
  /** With `keep` it outlives the tab, so that the link in the next alert opens signed in. */
  set(value, keep) {
    token.forget();
    (keep ? localStorage : sessionStorage).setItem(TOKEN_KEY, value);
  },
  forget() {
    for (const storage of [sessionStorage, localStorage]) storage.removeItem(TOKEN_KEY);
  },
};

export function query(parameters) {
  const given = Object.entries(parameters).filter(([, value]) => value != null && value !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

const cache = new Map();

/** Get what changes slowly, at most once a minute. An error is returned as `{ error }`. */
export async function getSlow(route, parameters = {}) {
  for (const [key, { atMs }] of cache) if (Date.now() - atMs > SLOW_DATA_MS) cache.delete(key);
  const key = route + query(parameters);
  if (cache.has(key)) return cache.get(key).data;
  const data = await optional(get(route, parameters));
  if (!data.error) cache.set(key, { atMs: Date.now(), data });
  return data;
}

/** Turn an API error into `{ error }`, so that one failing service affects only one card. */
export async function optional(request) {
  try {
    return await request;
  } catch (error) {
    if (error instanceof Refused) return { error: error.message };
    throw error;
  }
}

export const get = (route, parameters = {}, bearer = token.get()) => call(route + query(parameters), bearer);

export const getText = (route, parameters) => call(route + query(parameters), token.get(), {}, (text) => text);

export const post = (route, body) => call(route, token.get(), { method: "POST", body: JSON.stringify(body) });

async function call(address, bearer, request = {}, read = parse) {
  const headers = bearer ? { Authorization: `Bearer ${encodeHeader(bearer)}` } : {};
  let response, text;
  try {
    const signal = AbortSignal.timeout(TIMEOUT_MS);
    response = await fetch(`api/v1/${address}`, { ...request, headers, signal, ...FETCH_OPTIONS });
    text = await response.text();
  } catch {
    throw new Unreachable();
  }
  if (response.status === 401) throw new Unauthorized();
  const data = response.ok ? read(text) : parse(text);
  if (response.ok && data) return data;
  if (!data?.error && [502, 503, 504].includes(response.status)) throw new Unreachable();
  const cause = data?.error ?? `The server answered ${response.status}. Its log says why.`;
  throw new Refused(cause, response.status);
}

function parse(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

// A header holds bytes, and fetch throws on any character beyond them.
const encodeHeader = (text) => String.fromCharCode(...new TextEncoder().encode(text));
