// Element builders. A string child becomes a text node, so nothing is ever parsed as markup.

const SVG = "http://www.w3.org/2000/svg";

export function html(tag, attributes, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes, ...children) {
  return fill(document.createElementNS(SVG, tag), attributes, children);
}

/** Replace an element's children, leaving out `null`, `undefined` and `false`. */
export function replace(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(isPresent));
}

export function emptyState(title, ...advice) {
  return html("div", { class: "empty" }, html("strong", {}, title), html("p", {}, advice));
}

export function code(text) {
  return html("code", {}, text);
}

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice("on".length), value);
    else if (isPresent(value)) element.setAttribute(name, value);
  }
  replace(element, children);
  return element;
}

function isPresent(value) {
  return value != null && value !== false;
}
