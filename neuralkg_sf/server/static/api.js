// Calls the JSON API. URLs are relative, so that a proxy may serve the page under any path.

export class UnauthorizedError extends Error {}

export function storeToken(token) {
  sessionStorage.setItem("token", token);
}

/** Return the response of an endpoint. A refusal throws an Error with the server's message. */
export async function fetchResponse(endpoint, { query = {}, body, ...options } = {}) {
  const parameters = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null));
  const token = sessionStorage.getItem("token");
  const headers = {
    ...(body && { "Content-Type": "application/json" }),
    ...(token && { Authorization: `Bearer ${encodeURI(token)}` }),
  };
  const response = await fetch(`api/${endpoint}?${parameters}`, {
    ...options,
    headers,
    body: JSON.stringify(body),
  }).catch((cause) => {
    throw new Error("The server does not respond.", { cause });
  });
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({ detail: `HTTP status ${response.status}.` }));
  throw response.status === 401 ? new UnauthorizedError(detail) : new Error(detail);
}

export async function fetchJson(endpoint, options) {
  return (await fetchResponse(endpoint, options)).json();
}

export function selectTriple({ head, relation, tail }) {
  return { head, relation, tail };
}
