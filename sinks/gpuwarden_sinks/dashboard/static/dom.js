// Builds elements, and updates a page in place. Data only ever becomes text nodes and attributes.

const SVG = "http://www.w3.org/2000/svg";
const EVENTS = ["onclick", "onsubmit", "onpointermove", "onpointerleave"];

/** Return an element. `key` names it across updates, and `data` is a custom element's input. */
export function h(selector, properties, ...children) {
  return build((tag) => document.createElement(tag), selector, properties, children);
}

export function svg(selector, properties, ...children) {
  return build((tag) => document.createElementNS(SVG, tag), selector, properties, children);
}

function build(create, selector, properties, children) {
  const [tag, ...classes] = selector.split(".");
  const element = create(tag);
  if (classes.length) element.classList.add(...classes);
  for (const [name, value] of Object.entries(properties ?? {})) {
    if (value == null || value === false) continue;
    if (name === "style") Object.assign(element.style, value);
    else if (name === "key" || name === "data" || EVENTS.includes(name)) element[name] = value;
    else element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...present(children));
  return element;
}

function present(children) {
  return children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");
}

/** Make `parent` hold `children`, reusing its nodes so that scroll, focus and selection stay. */
export function update(parent, ...children) {
  const focused = document.activeElement;
  updateChildren(parent, [...h("div", null, children).childNodes]);
  if (focused?.isConnected && focused !== document.activeElement) {
    focused.focus({ preventScroll: true });
  }
}

function updateChildren(parent, wanted) {
  const identity = (node) => `${node.nodeName} ${node.key ?? ""}`;
  const spare = new Map();
  for (const node of [...parent.childNodes].reverse()) {
    if (!spare.has(identity(node))) spare.set(identity(node), []);
    spare.get(identity(node)).push(node);
  }
  const nodes = wanted.map((fresh) => {
    const old = spare.get(identity(fresh))?.pop();
    return old ? updateNode(old, fresh) : fresh;
  });
  for (const unused of [...spare.values()].flat()) unused.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function updateNode(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return old;
  }
  if (old.localName.includes("-")) {
    old.data = fresh.data;
    return old;
  }
  for (const { name } of [...old.attributes]) {
    // Whether a <details> is open is the reader's choice.
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (name === "open" || old.getAttribute(name) === value) continue;
    if (name === "style") old.style.cssText = value;
    else old.setAttribute(name, value);
  }
  for (const name of EVENTS) old[name] = fresh[name];
  updateChildren(old, [...fresh.childNodes]);
  return old;
}

/** An element that draws itself from `data`, and again when that or its width changes. */
export class Figure extends HTMLElement {
  #data;
  #resized = new ResizeObserver(() => requestAnimationFrame(() => this.#redraw()));

  get data() {
    return this.#data;
  }

  set data(value) {
    this.#data = value;
    this.#redraw();
  }

  connectedCallback() {
    this.#resized.observe(this);
    this.#redraw();
  }

  disconnectedCallback() {
    this.#resized.disconnect();
  }

  #redraw() {
    if (this.isConnected && this.clientWidth) this.draw(this.clientWidth);
  }
}
