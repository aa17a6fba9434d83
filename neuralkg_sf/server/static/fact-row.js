// One fact with its probability, its decision buttons and its evidence.

import { saveDecision } from "./decisions.js";
import { announceStatus, createElement, showError } from "./dom.js";
import { createEvidence } from "./evidence.js";
import { createTriple, formatProbability, formatTriple } from "./names.js";

const STATUS_TEXT = { accepted: "Accepted", rejected: "Rejected" };

export class FactRow {
  #fact;
  #buttons;
  #evidence = createElement("div", { class: "evidence", hidden: "" });

  constructor(fact) {
    this.#fact = fact;
    const createButton = (text, onclick) => createElement("button", { onclick }, text);
    const toggleDecision = (decision) => this.setDecision(fact.decision === decision ? null : decision);
    this.#buttons = {
      evidence: createButton("Evidence", () => this.toggleEvidence()),
      accepted: createButton("Accept", () => toggleDecision("accepted")),
      rejected: createButton("Reject", () => toggleDecision("rejected")),
    };
    this.#buttons.evidence.ariaExpanded = false;
    this.element = createElement(
      "li",
      { class: "fact", tabindex: 0, "aria-label": formatTriple(fact) },
      createProbability(fact.probability),
      createElement("div", {}, createTriple(fact), createAlternative(fact.alternative)),
      createElement("div", { class: "actions" }, ...Object.values(this.#buttons)),
      this.#evidence,
    );
    this.#renderDecision();
  }

  /** The row changes only after the server has stored the decision. */
  async setDecision(decision) {
    try {
      await saveDecision(this.#fact, decision);
    } catch (error) {
      this.element.classList.add("unsaved");
      showError(`The decision on “${formatTriple(this.#fact)}” was not saved. ${error.message}`);
      return;
    }
    this.element.classList.remove("unsaved");
    if (!document.querySelector(".unsaved")) showError("");
    this.#fact.decision = decision;
    this.#renderDecision();
    announceStatus(`${STATUS_TEXT[decision] ?? "Undecided"}: ${formatTriple(this.#fact)}`);
  }

  toggleEvidence() {
    const isOpen = !this.#evidence.toggleAttribute("hidden");
    this.#buttons.evidence.ariaExpanded = isOpen;
    if (!isOpen) return;
    const { alternative } = this.#fact;
    this.#evidence.replaceChildren(createEvidence(this.#fact));
    if (alternative) {
      const heading = createElement("p", {}, "Evidence for ", createTriple(alternative));
      this.#evidence.append(heading, createEvidence(alternative));
    }
  }

  #renderDecision() {
    this.element.dataset.decision = this.#fact.decision ?? "";
    for (const decision of Object.keys(STATUS_TEXT)) {
      this.#buttons[decision].ariaPressed = this.#fact.decision === decision;
    }
  }
}

function createProbability(probability) {
  const cell = createElement("div", { class: "probability" });
  if (probability != null) {
    const meter = createElement("meter", { value: probability, "aria-hidden": "true" });
    cell.append(formatProbability(probability), meter);
  }
  return cell;
}

function createAlternative(fact) {
  if (!fact) return null;
  const probability = ` (${formatProbability(fact.probability)})`;
  return createElement("div", { class: "alternative" }, "More probable: ", createTriple(fact), probability);
}
