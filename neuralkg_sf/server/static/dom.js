// Builds elements. A string always becomes a text node, so a name is never parsed as markup.

export function createElement(tag, attributes, ...children) {
  return fillElement(document.createElement(tag), attributes, children);
}

export function createSvgElement(tag, attributes, ...children) {
  return fillElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Attributes named on… are event listeners. Attributes and children that are null are omitted. */
function fillElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null) element.setAttribute(name, value);
  }
  element.append(...children.filter((child) => child != null));
  return element;
}

export function createNote(text) {
  return createElement("p", { class: "secondary" }, text);
}

/** Return a container that shows a placeholder, and then the result or the error of `load`. */
export function createAsyncSection(load) {
  const section = createElement("div", { "aria-busy": "true" }, createNote("Loading…"));
  load(section)
    .catch((error) => [createElement("p", { class: "error", role: "alert" }, error.message)])
    .then((children) => {
      section.replaceChildren(...children.filter((child) => child != null));
      section.removeAttribute("aria-busy");
    });
  return section;
}

export function showError(message) {
  document.getElementById("error").textContent = message;
}

export function announceStatus(message) {
  document.getElementById("announcement").textContent = message;
}
