// Shows entities, relations and triples by their labels.

import { createElement } from "./dom.js";

export function formatRoute(parameters) {
  return `#${new URLSearchParams(parameters)}`;
}

/** <bdi> keeps a right-to-left name from reordering the text around it. */
export function createName(name, label) {
  return createElement("bdi", { title: label === name ? null : name }, label);
}

export function createEntityLink(name, label) {
  const href = formatRoute({ view: "entity", name });
  return createElement("a", { class: "entity", href }, createName(name, label));
}

export function createTriple(fact) {
  return createElement(
    "span",
    { class: "triple" },
    createEntityLink(fact.head, fact.head_label),
    " ",
    createElement("span", { class: "relation" }, createName(fact.relation, fact.relation_label)),
    " ",
    createEntityLink(fact.tail, fact.tail_label),
  );
}

export function formatTriple(fact) {
  return ["head", "relation", "tail"].map((key) => fact[`${key}_label`]).join(", ");
}

/** Rounding never shows a probability as certain. */
export function formatProbability(probability) {
  if (probability < 0.001) return "<0.1%";
  return probability > 0.999 ? ">99.9%" : `${(100 * probability).toFixed(1)}%`;
}
