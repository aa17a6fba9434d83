// Saves and downloads decisions.

import { fetchJson, fetchResponse, selectTriple } from "./api.js";
import { createElement, showError } from "./dom.js";

// Requests are sent one at a time, so that the last key press is the one that is stored.
let lastRequest = Promise.resolve();
let pendingCount = 0;

addEventListener("beforeunload", (event) => {
  if (pendingCount) event.preventDefault();
});

/** Store "accepted", "rejected" or null. The promise resolves once the server has committed it. */
export function saveDecision(fact, decision) {
  const body = { ...selectTriple(fact), decision };
  const request = lastRequest.then(() => fetchJson("decisions", { method: "PUT", body }));
  pendingCount += 1;
  lastRequest = request.catch(() => {}).finally(() => (pendingCount -= 1));
  return request;
}

export function waitForDecisions() {
  return lastRequest;
}

/** A plain link could not send the token. */
export async function downloadDecisions() {
  try {
    await waitForDecisions();
    const href = URL.createObjectURL(await (await fetchResponse("decisions.csv")).blob());
    createElement("a", { href, download: "decisions.csv" }).click();
    URL.revokeObjectURL(href);
  } catch (error) {
    showError(`The download failed. ${error.message}`);
  }
}
