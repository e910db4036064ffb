// Requests to the server, and the errors of a lost connection.

// A request has no timeout of its own, since the first search may download a model. While one is
// pending, the server must instead answer a ping.
const [PING_INTERVAL_SECONDS, PING_TIMEOUT_SECONDS] = [2, 8];

/** A failure that is not caused by the request, which may therefore succeed later. */
export class TransientError extends Error {}

export const buildApiUrl = (name, parameters = {}) => `api/${name}?${new URLSearchParams(parameters)}`;

const createDisconnectedError = () =>
  new TransientError(
    `Cannot connect to ${location.host}: \`vidground view\` has stopped, or the SSH tunnel has closed. ` +
      "Start it again, and open the URL that it prints.",
  );

const createTimeoutError = () =>
  new TransientError(
    `${location.host} has not responded for ${PING_TIMEOUT_SECONDS} s: \`vidground view\` is suspended, or ` +
      "the SSH tunnel has stalled. Resume it with `fg` or reconnect, then retry.",
  );

let pendingPing = null;

function pingServer() {
  if (pendingPing) return pendingPing;
  const controller = new AbortController();
  const timer = setTimeout(() => controller.abort(), 1000 * PING_TIMEOUT_SECONDS);
  pendingPing = fetch(buildApiUrl("ping"), controller)
    .catch(() => Promise.reject(controller.signal.aborted ? createTimeoutError() : createDisconnectedError()))
    .finally(() => {
      clearTimeout(timer);
      pendingPing = null;
    });
  return pendingPing;
}

async function createResponseError(response) {
  const { detail } = await response.json().catch(() => ({}));
  const message =
    typeof detail === "string"
      ? detail
      : `The server returned status ${response.status}. The terminal of \`vidground view\` shows the cause.`;
  // After status 403, opening the new URL in another tab renews the cookie.
  return new (response.status >= 500 || response.status === 403 ? TransientError : Error)(message);
}

/** `bodyType` is the method of `Response` that reads the body. */
async function sendRequest(bodyType, name, parameters, signal) {
  const controller = new AbortController();
  const timer = setInterval(() => pingServer().catch((error) => controller.abort(error)), 1000 * PING_INTERVAL_SECONDS);
  try {
    const response = await fetch(buildApiUrl(name, parameters), {
      signal: AbortSignal.any([controller.signal, signal].filter(Boolean)),
    });
    if (!response.ok) throw await createResponseError(response);
    return await response[bodyType]();
  } catch (error) {
    throw controller.signal.reason ?? (error instanceof TypeError ? createDisconnectedError() : error);
  } finally {
    clearInterval(timer);
  }
}

export const fetchJson = (...request) => sendRequest("json", ...request);
export const fetchBlob = (...request) => sendRequest("blob", ...request);
export const fetchArrayBuffer = (...request) => sendRequest("arrayBuffer", ...request);
