// Draws the paths, or lists the neighbouring facts, that support a triple.

import { fetchJson, selectTriple } from "./api.js";
import { createAsyncSection, createElement, createNote, createSvgElement } from "./dom.js";
import { createEntityLink, createName, createTriple } from "./names.js";

const MAX_STROKE_WIDTH = 5;

export function createEvidence(fact) {
  return createAsyncSection(async () => {
    const { kind, evidence } = await fetchJson("explain", { method: "POST", body: selectTriple(fact) });
    if (!evidence.length) return [createNote("No supporting evidence was found.")];
    if (kind === "paths") {
      return [drawPaths(fact, evidence), createNote("A thicker path contributes more to the score.")];
    }
    const note = "The other facts of these entities that raise (+) or lower (−) the score most.";
    return [createElement("ul", { class: "supporting-facts" }, ...evidence.map(createFactItem)), createNote(note)];
  });
}

/** The head and the tail are drawn once, with one row for each path between them. */
function drawPaths(fact, paths) {
  const rows = paths.map((path) => drawPath(path, path.support / paths[0].support));
  return createElement(
    "figure",
    { class: "paths", "aria-label": "Supporting paths" },
    createElement("div", { class: "node endpoint" }, createEntityLink(fact.head, fact.head_label)),
    createElement("ol", {}, ...rows),
    createElement("div", { class: "node endpoint" }, createEntityLink(fact.tail, fact.tail_label)),
  );
}

function drawPath({ edges, support }, relativeSupport) {
  const strokeWidth = 1 + (MAX_STROKE_WIDTH - 1) * relativeSupport;
  const parts = edges.flatMap((edge) => {
    const end = edge.reversed ? "head" : "tail";
    const node = createElement("div", { class: "node" }, createEntityLink(edge[end], edge[`${end}_label`]));
    return [drawEdge(edge, strokeWidth), node];
  });
  return createElement("li", { title: `Support ${support.toPrecision(3)}` }, ...parts.slice(0, -1));
}

/** The arrow points from the fact's head to its tail. The style sheet mirrors a reversed edge. */
function drawEdge(edge, strokeWidth) {
  const arrow = createSvgElement(
    "svg",
    { role: "img", "aria-label": edge.reversed ? "backward" : "forward" },
    createSvgElement("line", { x1: -8, x2: "100%", y1: 8, y2: 8, "stroke-width": strokeWidth }),
    createSvgElement("svg", { x: "100%" }, createSvgElement("path", { d: "M-3 1 8 8-3 15z" })),
  );
  const label = createName(edge.relation, edge.relation_label);
  return createElement("div", { class: edge.reversed ? "edge reversed" : "edge" }, label, arrow);
}

function createFactItem({ edges: [fact], support }) {
  const text = `${support < 0 ? "−" : "+"}${Math.abs(support).toFixed(2)}`;
  return createElement("li", {}, createElement("span", { class: "support" }, text), createTriple(fact));
}
