// The fleet map: named tiles for a small fleet, and one drawing for a large one.

import { Figure, h, svg, update } from "./dom.js";
import { counted, hostName, number, shortModel } from "./format.js";
import { nodeLink } from "./links.js";
import { SHAPES, mark, symbolPath } from "./symbols.js";
import { healthBadge } from "./components.js";
import { hideTip, showTip } from "./tooltip.js";

const NAMED_NODES_MAX = 48;
const ROOMY_NODES_MAX = 4;
const HEALTH = ["OK", "WARN", "HOT", "CRIT"];
const FLAGS = { CRIT: "failing", HOT: "too hot", WARN: "warning signs", silent: "not reporting" };
const [COLUMNS, ROWS] = [4, 2];
const WORST_FIRST = ["stalled", "idle", "unknown", "warming", "busy", "free"];

export function fleetMap({ nodes, omitted }, verdicts) {
  const entry = (shape, text, count) =>
    h("li", null, mark(shape), text, count != null && h("b", null, number(count)));
  const flagEntry = (name) => h("li", null, h(`span.badge.flag-${name}`, null, name), FLAGS[name]);
  const isDense = nodes.length > NAMED_NODES_MAX;
  return [
    isDense ? h("dense-map", { data: nodes }) : tiles(nodes),
    h(
      "ul.legend",
      null,
      Object.entries(verdicts).reverse().map(([verdict, count]) => entry(verdict, verdict, count)),
      isDense ? Object.keys(FLAGS).map(flagEntry) : [entry("silent", "silent"), entry("fault", "hardware fault")],
    ),
    omitted > 0 &&
      h("p.note", null, `These nodes need attention most. Use search to find the other ${number(omitted)}.`),
  ];
}

const worstHealth = (node) => HEALTH.findLast((state) => node.health.includes(state)) ?? "OK";

function describe(node) {
  if (node.silent) return [["silent", counted(node.verdicts.length, "device")]];
  const count = (list, wanted) => [wanted, list.filter((each) => each === wanted).length];
  return [
    ...WORST_FIRST.map((verdict) => count(node.verdicts, verdict)),
    ...HEALTH.slice(1).map((state) => count(node.health, state)),
  ].filter(([, found]) => found);
}

const spoken = (node) => `${node.node}: ${describe(node).map(([what, n]) => `${n} ${what}`).join(", ")}`;

const tipFor = (node, x, y) => showTip(x, y, node.node, [[shortModel(node.model), ""], ...describe(node)]);

function tiles(nodes) {
  const roomy = nodes.length <= ROOMY_NODES_MAX;
  return h(roomy ? "div.tiles.roomy" : "div.tiles", null, nodes.map((node) => tile(node, roomy)));
}

function tile(node, roomy) {
  const cell = (verdict, n) => mark(node.silent ? "silent" : verdict, roomy ? 32 : 15, node.health[n] !== "OK");
  const badge = node.silent ? h("span.badge.flag-silent", null, "silent") : healthBadge(worstHealth(node));
  return h(
    "a.tile",
    {
      key: `${node.cluster}/${node.node}`,
      href: nodeLink(node.cluster, node.node),
      "aria-label": spoken(node),
      onpointermove: (event) => tipFor(node, event.clientX, event.clientY),
      onpointerleave: hideTip,
    },
    h("span.tile-head", null, h("b", null, hostName(node.node)), badge),
    h("span.cells", null, node.verdicts.map(cell)),
    roomy && h("span.second", null, shortModel(node.model)),
  );
}

/** Return the verdicts of a node's devices. If they do not all fit, the worst are shown. */
function cells({ verdicts }) {
  if (verdicts.length <= COLUMNS * ROWS) return verdicts;
  return verdicts.toSorted((a, b) => WORST_FIRST.indexOf(a) - WORST_FIRST.indexOf(b)).slice(0, COLUMNS * ROWS);
}

/** All marks of one shape are one path, which keeps 10,000 GPUs to a dozen elements. */
class DenseMap extends Figure {
  #grid;
  #chosen = -1;

  constructor() {
    super();
    this.addEventListener("pointermove", (event) => this.#choose(this.#under(event)));
    this.addEventListener("click", (event) => this.#open(this.#under(event)));
    this.addEventListener("keydown", (event) => this.#press(event));
    this.addEventListener("pointerleave", () => this.#choose(-1));
    this.addEventListener("blur", () => this.#choose(-1));
  }

  draw(width) {
    const nodes = this.data;
    const pitch = Math.max(6, Math.min(14, Math.floor(Math.sqrt((width * 400) / nodes.length / 13))));
    const gap = Math.round(pitch * 0.6);
    const across = Math.max(1, Math.floor(width / (COLUMNS * pitch + gap)));
    this.#grid = { pitch, across, width: Math.floor(width / across), height: ROWS * pitch + gap };
    const paths = Object.fromEntries(Object.keys(SHAPES).map((shape) => [shape, ""]));
    const flags = [];
    nodes.forEach((node, position) => {
      const [left, top] = this.#corner(position);
      const trouble = node.silent ? "silent" : worstHealth(node);
      if (trouble !== "OK") flags.push(this.#flag(position, trouble));
      else
        cells(node).forEach((verdict, n) => {
          paths[verdict] += SHAPES[verdict](left + (n % COLUMNS) * pitch, top + Math.floor(n / COLUMNS) * pitch, pitch - 1);
        });
    });
    Object.assign(this, { tabIndex: 0, role: "application" });
    this.ariaLabel = `Map of ${counted(nodes.length, "node")}. The arrow keys move, and Enter opens one.`;
    const height = Math.ceil(nodes.length / across) * this.#grid.height + 2;
    const marks = Object.entries(paths).map(([shape, d]) => symbolPath(shape, d));
    const chosen = svg("path.chosen", { d: this.#frame(this.#chosen) });
    update(this, svg("svg", { width, height }, marks, flags, chosen));
  }

  /** A mark is too small to tell faults apart, so the whole node is given to a word. */
  #flag(position, name) {
    const [left, top] = this.#corner(position);
    const { pitch } = this.#grid;
    const middle = { x: left + (COLUMNS * pitch - 1) / 2, y: top + (ROWS * pitch - 1) / 2 };
    const word = svg("text", { ...middle, "font-size": Math.min(13, 1.3 * pitch) }, name);
    return svg(`g.flag-${name}`, null, svg("path", { d: this.#frame(position) }), word);
  }

  #corner(position) {
    const { across, width, height } = this.#grid;
    return [3 + (position % across) * width, 3 + Math.floor(position / across) * height];
  }

  #frame(position) {
    if (!this.data[position]) return "";
    const [left, top] = this.#corner(position);
    const [width, height] = [COLUMNS * this.#grid.pitch + 3, ROWS * this.#grid.pitch + 3];
    return `M${left - 2} ${top - 2}h${width}v${height}h${-width}z`;
  }

  #under({ clientX, clientY }) {
    const { across, width, height } = this.#grid;
    const box = this.getBoundingClientRect();
    const column = Math.floor((clientX - box.left) / width);
    return column < across ? Math.floor((clientY - box.top) / height) * across + column : -1;
  }

  #press(event) {
    if (event.key === "Enter") return this.#open(this.#chosen);
    const { across } = this.#grid;
    const move = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -across, ArrowDown: across }[event.key];
    if (move === undefined) return;
    event.preventDefault();
    const to = this.#chosen < 0 ? 0 : this.#chosen + move;
    if (this.data[to]) this.#choose(to);
  }

  #choose(position) {
    this.#chosen = position;
    this.querySelector(".chosen").setAttribute("d", this.#frame(position));
    if (!this.data[position]) return hideTip();
    const box = this.getBoundingClientRect();
    const [left, top] = this.#corner(position);
    tipFor(this.data[position], box.left + left + this.#grid.width / 2, box.top + top + 6);
  }

  #open(position) {
    const node = this.data[position];
    if (node) location.hash = nodeLink(node.cluster, node.node);
  }
}

customElements.define("dense-map", DenseMap);
