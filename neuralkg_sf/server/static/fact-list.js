// A paginated list of facts that is reviewed by mouse or keyboard.

import { fetchJson } from "./api.js";
import { waitForDecisions } from "./decisions.js";
import { createAsyncSection, createElement, createNote, showError } from "./dom.js";
import { FactRow } from "./fact-row.js";

const DEFAULT_PAGE_SIZE = 20;
const DECISION_KEYS = new Map([["a", "accepted"], ["r", "rejected"], ["u", null]]);
const MOVE_KEYS = new Map([["arrowdown", 1], ["j", 1], ["arrowup", -1], ["k", -1]]);

/** List the facts of an endpoint that takes `offset` and `top_k`. `signal` stops the requests. */
export function createFactList(endpoint, query, signal) {
  return createAsyncSection(async (section) => {
    const progress = createElement("progress", { "aria-label": "Progress" });
    const showProgress = (fraction) => {
      if (fraction) progress.value = fraction;
      if (!progress.isConnected) section.replaceChildren(createNote("Computing the list…"), progress);
    };
    const fetchPage = async (offset) => {
      await waitForDecisions();
      while (true) {
        // The server holds each request for up to a second while it computes the list.
        const page = await fetchJson(endpoint, { query: { top_k: DEFAULT_PAGE_SIZE, ...query, offset }, signal });
        if (page.facts) return page;
        if (!offset) showProgress(page.progress);
      }
    };
    const page = await fetchPage(0);
    const note = page.note && createNote(page.note);
    return page.total ? [note, ...new FactList(page, fetchPage).elements] : [note, createNote("No facts.")];
  });
}

export function createKeyboardHelp() {
  const keys = { "↓ ↑": "move", A: "accept as true", R: "reject as false", U: "undo", E: "evidence" };
  const items = Object.entries(keys).map(([key, action]) =>
    createElement("span", {}, createElement("kbd", {}, key), ` ${action}`),
  );
  return createElement("p", { class: "keys secondary" }, "On a focused fact:", ...items);
}

class FactList {
  #rows = [];
  #fetchPage;
  #pendingPage = null;
  #list = createElement("ol", { class: "facts", onkeydown: (event) => this.#handleKey(event) });
  #count = createElement("span", { class: "secondary" });
  #moreButton = createElement("button", { onclick: () => this.#focusRow(this.#rows.length) }, "Show more");

  constructor(firstPage, fetchPage) {
    this.#fetchPage = fetchPage;
    this.elements = [this.#list, createElement("p", { class: "pagination" }, this.#count, this.#moreButton)];
    this.#appendPage(firstPage);
  }

  #appendPage({ facts, total }) {
    const rows = facts.map((fact) => new FactRow(fact));
    this.#rows.push(...rows);
    this.#list.append(...rows.map((row) => row.element));
    this.#count.textContent = `${this.#rows.length.toLocaleString()} of ${total.toLocaleString()}`;
    this.#moreButton.hidden = this.#rows.length >= total;
  }

  /** Focus the row at `index`, after loading the next page if that has the row. */
  async #focusRow(index) {
    if (index === this.#rows.length && !this.#moreButton.hidden) {
      this.#pendingPage ??= this.#fetchPage(index)
        .then((page) => this.#appendPage(page))
        .catch((error) => this.#list.isConnected && showError(error.message))
        .finally(() => (this.#pendingPage = null));
      await this.#pendingPage;
    }
    this.#rows[index]?.element.focus();
  }

  #handleKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const key = event.key.toLowerCase();
    const index = this.#rows.findIndex((row) => row.element.contains(event.target));
    const row = this.#rows[index];
    if (MOVE_KEYS.has(key)) {
      this.#focusRow(index + MOVE_KEYS.get(key));
    } else if (DECISION_KEYS.has(key)) {
      // A held key, or one pressed while the next page loads, would decide on an unseen fact.
      if (event.repeat || this.#pendingPage) return;
      row.setDecision(DECISION_KEYS.get(key));
      if (DECISION_KEYS.get(key)) this.#focusRow(index + 1);
    } else if (key === "e" || (key === "enter" && event.target === row.element)) {
      row.toggleEvidence();
    } else {
      return;
    }
    event.preventDefault();
  }
}
