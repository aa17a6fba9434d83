// Searches for entities as the user types.

import { fetchJson } from "./api.js";
import { announceStatus, createElement, createNote } from "./dom.js";
import { createEntityLink, formatRoute } from "./names.js";

export function createSearch(initialText) {
  const results = createElement("div", {});
  const input = createElement("input", {
    type: "search",
    "aria-label": "Search for an entity",
    placeholder: "Search by label or ID",
    maxlength: 200,
    value: initialText,
    oninput: () => {
      history.replaceState(null, "", formatRoute({ view: "search", text: input.value }));
      updateResults();
    },
  });
  let latestSearch;

  function updateResults() {
    const search = fetchJson("search", { query: { text: input.value, top_k: 20 } })
      .then(({ entities }) => createResultList(entities))
      .catch((error) => createElement("p", { class: "error", role: "alert" }, error.message))
      .then((content) => search === latestSearch && results.replaceChildren(content));
    latestSearch = search;
  }

  async function handleKey(event) {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.isComposing || !(step || (event.key === "Enter" && event.target === input))) return;
    event.preventDefault();
    await latestSearch;
    const targets = [input, ...results.querySelectorAll("a")];
    if (step) targets[targets.indexOf(document.activeElement) + step]?.focus();
    else targets[1]?.click();
  }

  updateResults();
  return createElement("search", { onkeydown: handleKey }, input, results);
}

export function formatEntityDetails({ entity, label, types, facts }) {
  const count = `${facts.toLocaleString()} ${facts === 1 ? "fact" : "facts"}`;
  return [label !== entity && entity, types.join(", "), count].filter(Boolean).join(" · ");
}

function createResultList(entities) {
  announceStatus(`Entities found: ${entities.length}`);
  if (!entities.length) return createNote("No entity matches.");
  const items = entities.map((entity) =>
    createElement(
      "li",
      {},
      createEntityLink(entity.entity, entity.label),
      createElement("bdi", { class: "secondary" }, formatEntityDetails(entity)),
    ),
  );
  return createElement("ul", { class: "entities" }, ...items);
}
