// The components that pages are made of.

import { h } from "./dom.js";
import { MISSING, counted, duration, hourly, moment, number, words, workloadName } from "./format.js";
import { changed, nodeLink, served, workloadLink } from "./links.js";
import { mark } from "./symbols.js";

// Okabe-Ito colours, which stay apart under the common kinds of colour blindness.
const CLASS_COLOURS = {
  idle: "gray",
  tensor_heavy: "blue",
  tensor: "blue",
  fp64: "teal",
  io: "orange",
  memory_bound: "amber",
  compute_heavy: "mauve",
  compute_active: "mauve",
  memory_active: "amber",
  busy_low_sm: "mauve",
  low_utilization: "gray",
  mixed: "gray",
};
const HEALTH_SEVERITIES = { WARN: "notice", HOT: "warning", CRIT: "critical" };

export function heading(title, details = [], ...tools) {
  const facts = details.filter(Boolean).map((detail) => h("span", null, detail));
  return h(
    "div.heading",
    null,
    h("div", null, h("h1", null, title), facts.length > 0 && h("p.facts", null, facts)),
    tools,
  );
}

export function card(title, { aside } = {}, ...children) {
  const head = h("header", null, h("h2", null, title), aside && h("span.aside", null, aside));
  return h("section.card", { key: title, "aria-label": title }, head, children);
}

export const columns = (...cards) => h("div.columns", null, cards);

export const stats = (...each) => h("dl.stats", null, each);

export function stat(label, value, detail, { unit, alarming } = {}) {
  return h(
    alarming ? "div.stat.alarming" : "div.stat",
    null,
    h("dt", null, label),
    h("dd.value", null, value, unit && h("small", null, unit)),
    h("dd.detail", null, detail),
  );
}

export const empty = (...text) => h("p.empty", null, text);

export const note = (...text) => h("p.note", null, text);

export const code = (text) => h("code", null, text);

export const more = (omitted, noun) => omitted > 0 && note(`And ${counted(omitted, `more ${noun}`)}.`);

/** Links to the previous and the next part of a list that the parameter `offset` pages. */
export function pager(offset, length, omitted) {
  const link = (to, text) => h("a", { href: changed({ offset: to || "" }) }, text);
  const previous = offset > 0 && link(Math.max(0, offset - length), "Previous");
  const next = omitted > 0 && link(Number(offset) + length, `Next (${number(omitted)} more)`);
  return (previous || next) && note(previous, previous && next && " · ", next);
}

/** Show `answer`, or the reason why the server refused the request. */
export const unlessRefused = (answer, show) => (answer.error ? empty(answer.error) : show(answer));

/** A column whose name starts with `>` is aligned right. Rows are `{ key, cells }`. */
export function table(names, rows) {
  const align = (n) => (names[n].startsWith(">") ? ".right" : "");
  const head = names.map((name, n) => h(`th${align(n)}`, { scope: "col" }, name.replace(/^>/, "")));
  const row = ({ key, cells }) =>
    h("tr", { key }, cells.map((cell, n) => h(`td${align(n)}`, null, cell ?? MISSING)));
  return h(
    "div.scrolls",
    null,
    h("table", null, h("thead", null, h("tr", null, head)), h("tbody", null, rows.map(row))),
  );
}

export const twoLines = (first, second) => [h("div", null, first), second && h("div.second", null, second)];

/** Links that set one parameter of this page. `choices` are `[value, label]`. */
export function switcher(label, parameter, current, choices) {
  const link = ([value, text]) =>
    h("a", { href: changed({ [parameter]: value }), "aria-current": String(value) === String(current) && "true" }, text);
  return h("nav.switcher", { "aria-label": label }, choices.map(link));
}

const SPANS = [[1, "1 h"], [6, "6 h"], [24, "24 h"], [168, "7 d"], [720, "30 d"]];

export const spanSwitcher = (hours) => switcher("Span", "hours", hours, SPANS);

export const severityBadge = (severity) => h(`span.badge.severity-${severity}`, null, severity);

export const healthBadge = (health) =>
  health !== "OK" && h(`span.badge.severity-${HEALTH_SEVERITIES[health]}`, null, health);

export const verdictBadge = (verdict) => h("span.verdict", null, mark(verdict), verdict);

export const classBadge = (name) =>
  name ? h(`span.badge.class.class-${CLASS_COLOURS[name] ?? "gray"}`, null, words(name)) : MISSING;

export const sourcePill = (source) => source && h("span.pill", { title: "Data source" }, source);

export const nodeAnchor = (cluster, node) => h("a", { href: nodeLink(cluster, node) }, node);

export const workloadAnchor = (cluster, workload) =>
  h("a", { href: workloadLink(cluster, workload) }, workloadName(workload));

/** A bar beside its number. */
export function meter(share, text, tone = "blue") {
  if (share == null) return text;
  const fill = h(`i.tone-${tone}`, { style: { width: `${Math.min(100, 100 * share).toFixed(1)}%` } });
  return h("span.meter", null, h("span.track", { "aria-hidden": "true" }, fill), h("span", null, text));
}

export const ago = (atMs, nowMs) =>
  h("time", { datetime: new Date(atMs).toISOString(), title: moment(atMs) }, `${duration(nowMs - atMs)} ago`);

export function findingList({ groups, omitted }, nowMs, whenEmpty) {
  if (!groups.length) return empty(whenEmpty);
  const item = ({ finding, kinds, devices, cost_usd_per_hour: cost, page }) => {
    const resolved = finding.resolved_at_ms != null;
    return h(
      "li",
      { key: finding.id },
      severityBadge(resolved ? finding.peak_severity : finding.severity),
      h(
        "div",
        null,
        h("a", { href: served(page) }, finding.summary),
        h(
          "p.facts",
          null,
          h("span", null, kinds.map(words).join(", ")),
          devices > 1 && h("b", null, `${number(devices)} devices${cost == null ? "" : `, ${hourly(cost)} in all`}`),
          h("span", null, "opened ", ago(finding.opened_at_ms, nowMs)),
          resolved && h("span", null, "resolved ", ago(finding.resolved_at_ms, nowMs)),
          finding.acknowledged_by && h("span", null, `acknowledged by ${finding.acknowledged_by}`),
        ),
      ),
    );
  };
  return [h("ul.items", null, groups.map(item)), more(omitted, "group")];
}
