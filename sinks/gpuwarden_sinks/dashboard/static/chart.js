// Lines over time. A missing value, or a missing step, is a gap and never a zero.

import { Figure, h, svg, update } from "./dom.js";
import { MISSING, clock, day, moment } from "./format.js";
import { hideTip, showTip } from "./tooltip.js";

const HEIGHT = 170;
const EDGE = { top: 10, right: 10, bottom: 24 };
const SPAN_MS_MIN = 3_600_000;
const DAY_MS = 86_400_000;
const CHARACTER_WIDTH = 7;
const TICK_MINUTES = [5, 15, 30, 60, 120, 180, 360, 720, 1440, 2880, 10_080, 43_200];

/**
 * Draw `series`, each `{ name, values, tone, dashed, area }`, over the steps of a history answer.
 * `format` spells a value, and `axis` a tick. The axis reaches at least `top`.
 */
export function chart({ at_ms, step_ms: stepMs, period }, { label, series, format, axis = format, top = 0 }) {
  const drawn = series.filter(({ values }) => values.some((value) => value != null));
  if (!drawn.length) {
    return h("p.empty.chart-empty", null, "Nothing is recorded in this period. History is updated every 5 minutes.");
  }
  // The time before history began is left out, so that a new server's first hour fills the chart.
  const fromMs = Math.max(period.from_ms, Math.min(period.oldest_ms, period.to_ms - SPAN_MS_MIN));
  const data = { label, times: at_ms, stepMs, fromMs, toMs: period.to_ms, series: drawn, format, axis, top };
  return [h("time-chart", { data }), h("ul.legend", null, drawn.map(legendEntry))];
}

function legendEntry(series) {
  const line = svg(lineSelector(series), { d: "M1 5H19" });
  return h("li", null, svg("svg", { width: 20, height: 10, "aria-hidden": "true" }, line), series.name);
}

const lineSelector = ({ tone, dashed }) => `path.line.tone-${tone}${dashed ? ".dashed" : ""}`;

const utcDay = (atMs) => `${new Date(atMs).toLocaleDateString([], { month: "short", day: "numeric", timeZone: "UTC" })} (UTC)`;

function valueTicks(highest) {
  const rough = (highest || 1) / 4;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 2.5, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const count = Math.max(1, Math.ceil((highest || 1) / step - 1e-9));
  return Array.from({ length: count + 1 }, (_, n) => Number((n * step).toPrecision(12)));
}

function timeTicks(fromMs, toMs, most) {
  const minutes = TICK_MINUTES.find((each) => (toMs - fromMs) / (each * 60_000) <= most);
  const stepMs = (minutes ?? TICK_MINUTES.at(-1)) * 60_000;
  const zoneMs = new Date(toMs).getTimezoneOffset() * 60_000;
  const ticks = [];
  for (let at = Math.ceil((fromMs - zoneMs) / stepMs) * stepMs; at + zoneMs <= toMs; at += stepMs) {
    const atMs = at + zoneMs;
    ticks.push({ atMs, text: at % DAY_MS === 0 ? day(atMs) : clock(atMs) });
  }
  return ticks;
}

/** Return the runs of neighbouring steps that all have a value. */
function runs(values) {
  const found = [];
  values.forEach((value, step) => {
    if (value == null) return;
    if (values[step - 1] == null) found.push([]);
    found.at(-1).push(step);
  });
  return found;
}

class TimeChart extends Figure {
  #x;
  #y;
  #cursorMs = null;

  constructor() {
    super();
    this.addEventListener("pointermove", (event) => this.#pointAt(event));
    this.addEventListener("keydown", (event) => this.#step(event));
    this.addEventListener("pointerleave", () => this.#moveTo(null));
    this.addEventListener("blur", () => this.#moveTo(null));
  }

  draw(width) {
    const { label, series, fromMs, toMs, axis, top } = this.data;
    const ticks = valueTicks(Math.max(top, ...series.flatMap(({ values }) => values)));
    const left = 12 + CHARACTER_WIDTH * Math.max(...ticks.map((tick) => axis(tick).length));
    const [right, bottom] = [width - EDGE.right, HEIGHT - EDGE.bottom];
    this.#x = (atMs) => left + ((right - left) * Math.max(0, atMs - fromMs)) / (toMs - fromMs);
    this.#y = (value) => bottom - ((bottom - EDGE.top) * value) / ticks.at(-1);
    Object.assign(this, { tabIndex: 0, role: "img" });
    this.ariaLabel = `${label}. The arrow keys read its values.`;
    const valueAxis = ticks.map((tick) => [
      svg(tick ? "path.grid" : "path.base", { d: `M${left} ${Math.round(this.#y(tick)) + 0.5}H${right}` }),
      svg("text", { x: left - 8, y: this.#y(tick) + 4, "text-anchor": "end" }, axis(tick)),
    ]);
    const timeAxis = timeTicks(fromMs, toMs, (right - left) / 70).map(({ atMs, text }) =>
      svg("text", { x: Math.min(this.#x(atMs), width - 20), y: HEIGHT - 6, "text-anchor": "middle" }, text),
    );
    const lines = series.map((each) => this.#line(each));
    update(this, svg("svg", { width, height: HEIGHT }, valueAxis, timeAxis, lines, this.#cursor()));
  }

  #line(series) {
    const at = (step, value) => `${this.#x(this.data.times[step]).toFixed(1)} ${this.#y(value).toFixed(1)}`;
    let [line, area] = ["", ""];
    for (const run of runs(series.values)) {
      const path = `M${run.map((step) => at(step, series.values[step])).join("L")}`;
      line += run.length > 1 ? path : `${path}h2`;
      area += `${path}L${at(run.at(-1), 0)}L${at(run[0], 0)}Z`;
    }
    return [
      series.area && svg(`path.area.tone-${series.tone}`, { d: area }),
      svg(lineSelector(series), { d: line }),
    ];
  }

  #cursor() {
    const step = this.data.times.indexOf(this.#cursorMs);
    if (step < 0) return null;
    const x = this.#x(this.#cursorMs);
    const dot = ({ values, tone }) =>
      values[step] != null && svg(`circle.dot.tone-${tone}`, { cx: x, cy: this.#y(values[step]), r: 4 });
    const rule = svg("path.cursor", { d: `M${x} ${EDGE.top}V${HEIGHT - EDGE.bottom}` });
    return svg("g", null, rule, this.data.series.map(dot));
  }

  /** Return the times from the first value to the last, which are those that the cursor visits. */
  #stops() {
    const known = (_, step) => this.data.series.some(({ values }) => values[step] != null);
    const { times } = this.data;
    return times.slice(times.findIndex(known), times.findLastIndex(known) + 1);
  }

  #pointAt({ clientX }) {
    const x = clientX - this.getBoundingClientRect().left;
    const distance = (atMs) => Math.abs(this.#x(atMs) - x);
    this.#moveTo(this.#stops().reduce((a, b) => (distance(b) < distance(a) ? b : a)));
  }

  #step(event) {
    const stops = this.#stops();
    const [now, last] = [stops.indexOf(this.#cursorMs), stops.length - 1];
    const to = { ArrowLeft: now < 0 ? last : now - 1, ArrowRight: now + 1, Home: 0, End: last }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    this.#moveTo(stops[Math.min(last, Math.max(0, to))]);
  }

  #moveTo(atMs) {
    this.#cursorMs = atMs;
    if (this.clientWidth) this.draw(this.clientWidth);
    if (atMs == null) return hideTip();
    const { series, format, times, stepMs } = this.data;
    const step = times.indexOf(atMs);
    const box = this.getBoundingClientRect();
    const rows = series.map(({ name, values }) => [name, values[step] == null ? MISSING : format(values[step])]);
    showTip(box.left + this.#x(atMs), box.top, stepMs === DAY_MS ? utcDay(atMs) : moment(atMs), rows);
  }
}

customElements.define("time-chart", TimeChart);
