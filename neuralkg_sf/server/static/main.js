// Renders the view that the URL's fragment names.

import { UnauthorizedError, fetchJson, storeToken } from "./api.js";
import { createElement } from "./dom.js";
import { formatRoute } from "./names.js";
import { VIEWS, createTokenView } from "./views.js";

const PRIOR_NOTE = "They assume that true and false candidates are equally common.";

let controller;
let graph;

/** Return the fragment's parameters. A token moves to the session, out of the address bar. */
function readRoute() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  if (parameters.has("token")) {
    storeToken(parameters.get("token"));
    parameters.delete("token");
    history.replaceState(null, "", formatRoute(parameters));
  }
  return parameters;
}

async function createView(name, parameters, signal) {
  try {
    graph ??= await fetchJson("graph", { signal });
    const counts = `${graph.entities.toLocaleString()} entities, ${graph.facts.toLocaleString()} facts`;
    document.getElementById("summary").textContent = `${graph.model} · ${counts}`;
    document.querySelector("footer").textContent = `Probabilities are ${graph.calibration}. ${PRIOR_NOTE}`;
    return await VIEWS.get(name)({ parameters, graph, signal });
  } catch (error) {
    if (error instanceof UnauthorizedError) return createTokenView(renderRoute);
    return { title: "Error", elements: [createElement("p", { class: "error" }, error.message)] };
  }
}

async function renderRoute() {
  controller?.abort();
  const { signal } = (controller = new AbortController());
  const parameters = readRoute();
  const name = VIEWS.has(parameters.get("view")) ? parameters.get("view") : "search";
  const { title, elements } = await createView(name, parameters, signal);
  if (signal.aborted) return;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === formatRoute({ view: name === "entity" ? "search" : name }) ? "page" : null;
  }
  document.title = `${title} · NeuralKG-SF`;
  const main = document.querySelector("main");
  const heading = createElement("h1", { tabindex: -1 }, title);
  main.replaceChildren(heading, ...elements);
  (main.querySelector("input") ?? heading).focus();
}

addEventListener("hashchange", renderRoute);
renderRoute();
