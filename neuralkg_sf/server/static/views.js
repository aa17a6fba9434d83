// Each view maps the route's parameters to its title and its elements.

import { fetchJson, storeToken } from "./api.js";
import { downloadDecisions } from "./decisions.js";
import { createElement, createNote } from "./dom.js";
import { createFactList, createKeyboardHelp } from "./fact-list.js";
import { formatRoute } from "./names.js";
import { createSearch, formatEntityDetails } from "./search.js";

export const VIEWS = new Map([
  ["search", createSearchView],
  ["entity", createEntityView],
  ["complete", createCompleteView],
  ["audit", createAuditView],
  ["decisions", createDecisionsView],
]);

function createSearchView({ parameters }) {
  return { title: "Entities", elements: [createSearch(parameters.get("text"))] };
}

async function createEntityView({ parameters, signal }) {
  const entity = await fetchJson("entity", { query: { name: parameters.get("name") }, signal });
  const createSection = (title, endpoint) =>
    createElement(
      "section",
      { "aria-label": title },
      createElement("h2", {}, title),
      createFactList(endpoint, { entity: entity.entity, top_k: 8 }, signal),
    );
  return {
    title: entity.label,
    elements: [
      createNote(formatEntityDetails(entity)),
      createKeyboardHelp(),
      createSection("Known facts", "facts"),
      createSection("Predicted facts", "complete"),
    ],
  };
}

function createCompleteView(context) {
  const description = "Facts that the graph lacks, most probable first.";
  return { title: "Missing facts", elements: createReview("complete", description, context) };
}

function createAuditView(context) {
  const description = "Facts of the graph that are least probable given the others. Reject the wrong ones.";
  return { title: "Suspect facts", elements: createReview("audit", description, context) };
}

function createDecisionsView({ signal }) {
  return {
    title: "Decisions",
    elements: [
      createNote("Every accepted and rejected fact, latest first."),
      createElement("p", {}, createElement("button", { onclick: downloadDecisions }, "Download CSV")),
      createKeyboardHelp(),
      createFactList("decisions", {}, signal),
    ],
  };
}

export function createTokenView(onSubmit) {
  const input = createElement("input", { type: "password", required: "", autocomplete: "off" });
  const onsubmit = (event) => {
    event.preventDefault();
    storeToken(input.value.trim());
    onSubmit();
  };
  const label = createElement("label", {}, "Token ", input);
  return {
    title: "Token required",
    elements: [
      createNote("The token is missing or wrong. Ask whoever started the server for it."),
      createElement("form", { onsubmit }, label, createElement("button", {}, "Continue")),
    ],
  };
}

/** The filter is applied by a button: browsing the options must not start a computation each. */
function createReview(view, description, { parameters, graph, signal }) {
  const relation = parameters.get("relation") || null;
  const options = graph.relations
    .map((item) => new Option(item.label, item.relation, false, item.relation === relation))
    .toSorted((first, second) => first.text.localeCompare(second.text));
  const select = createElement("select", {}, new Option("All", ""), ...options);
  const onsubmit = (event) => {
    event.preventDefault();
    location.hash = formatRoute({ view, relation: select.value });
  };
  const label = createElement("label", {}, "Relation ", select);
  return [
    createNote(description),
    createElement("form", { onsubmit }, label, createElement("button", {}, "Filter")),
    createKeyboardHelp(),
    createFactList(view, { relation }, signal),
  ];
}
