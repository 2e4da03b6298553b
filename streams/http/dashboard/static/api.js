// Requests to the worker that served this page.

const POLL_INTERVAL_MS = 2000;
const REQUEST_TIMEOUT_MS = 15000;
// The page's own URL may contain credentials, which fetch rejects.
const BASE_URL = location.origin + location.pathname;

/** Resolve to the response's JSON, or reject with an error whose message can be shown. */
async function requestJson(path, options) {
  const requestOptions = { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS), ...options };
  const rejectAsUnavailable = (cause) => Promise.reject(new Error("The worker is not responding.", { cause }));
  const response = await fetch(new URL(path, BASE_URL), requestOptions).catch(rejectAsUnavailable);
  if (response.ok) return response.json().catch(rejectAsUnavailable);
  const errorBody = await response.json().catch(() => ({})); // a proxy's error page is not JSON
  throw new Error(errorBody.error ?? `The worker is not responding (HTTP status ${response.status}).`);
}

export function fetchDashboardData(endpoint, parameters = {}, options = {}) {
  return requestJson(`dashboard/${endpoint}?${new URLSearchParams(parameters)}`, { cache: "no-store", ...options });
}

export const sendEvent = (event) => requestJson("v1/events", { method: "POST", body: JSON.stringify(event) });

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Call `refresh` immediately and then every POLL_INTERVAL_MS, except while the page is hidden. */
export async function startPolling(refresh) {
  for (;;) {
    if (!document.hidden) await refresh().catch(reportError);
    await sleep(POLL_INTERVAL_MS);
  }
}

/** Poll an `endpoint` that responds with `{ value, error }`. After a failed request, `render` gets the last value. */
export function pollCachedEndpoint(endpoint, render) {
  let result = {};
  startPolling(async () => {
    result = await fetchDashboardData(endpoint).catch((error) => ({ value: result.value, error: error.message }));
    render(result);
  });
}

/** Return a random id. `crypto.randomUUID` is unavailable over plain HTTP, except on localhost. */
export function generateId(byteCount) {
  const bytes = crypto.getRandomValues(new Uint8Array(byteCount));
  return `dashboard-${Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("")}`;
}
