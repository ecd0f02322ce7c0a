// The components that pages are made of.

import { h } from "./dom.js";
import { MISSING, counted, duration, moment, words, workloadName } from "./format.js";
import { changeAnchor, currentRoute, nodeLink, teamLink, workloadLink } from "./links.js";
import { mark } from "./symbols.js";
import { table } from "./table.js";

export { button } from "./button.js";
export { askedPage, pager, shownPart } from "./paging.js";
export { table };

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
const ACTION_SEVERITIES = {
  announced: "notice",
  reclaimed: "notice",
  quarantined: "notice",
  reverted: "warning",
  breaker_tripped: "warning",
  fault: "warning",
};
const HEALTH_SEVERITIES = { WARN: "notice", HOT: "warning", CRIT: "critical" };

export function heading(title, details = [], ...tools) {
  return h("div.heading", null, h("div", null, h("h1", null, title), facts(details)), tools);
}

export function facts(details) {
  const present = details.filter(Boolean).map((detail) => h("span", null, detail));
  return present.length > 0 && h("p.facts", null, present);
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

/** Show `answer`, or the reason why the server refused the request. */
export const unlessRefused = (answer, show) => (answer.error ? empty(answer.error) : show(answer));

export const twoLines = (first, second) => [h("div", null, first), second && h("div.second", null, second)];

/** Links that set one parameter, and so start each list anew. `choices` are `[value, label]`. */
export function switcher(label, parameter, current, choices) {
  const offsets = Object.keys(currentRoute().parameters).filter((name) => name.endsWith("offset"));
  const restart = Object.fromEntries(offsets.map((name) => [name, ""]));
  const link = ([value, text]) =>
    changeAnchor({ ...restart, [parameter]: value }, text, { "aria-current": String(value) === String(current) && "true" });
  return h("nav.switcher", { "aria-label": label }, choices.map(link));
}

export const severityBadge = (severity) => h(`span.badge.severity-${severity}`, null, severity);

export const healthBadge = (health) =>
  health !== "OK" && h(`span.badge.severity-${HEALTH_SEVERITIES[health]}`, null, health);

export const verdictBadge = (verdict) => h("span.verdict", null, mark(verdict), verdict);

export const classBadge = (name) =>
  name ? h(`span.badge.class.class-${CLASS_COLOURS[name] ?? "gray"}`, null, words(name)) : MISSING;

export const sourcePill = (source) => source && h("span.pill", { title: "Data source" }, source);

export const nodeAnchor = (cluster, node) => h("a.node-name", { href: nodeLink(cluster, node) }, node);

export const teamAnchor = (team, period) => team && h("a", { href: teamLink(team, period) }, team);

/** Return the parts that are present, with a dot between them. */
export const dotted = (...parts) => parts.filter(Boolean).map((part, n) => [n > 0 && " · ", part]);

export const workloadAnchor = (cluster, workload) =>
  h("a", { href: workloadLink(cluster, workload) }, workloadName(workload));

/** A bar beside its number. */
export function meter(share, text, tone = "blue") {
  if (share == null) return text;
  const fill = h(`i.tone-${tone}`, { style: { width: `${Math.min(100, 100 * share).toFixed(1)}%` } });
  return h("span.meter", null, h("span.track", { "aria-hidden": "true" }, fill), h("span", null, text));
}

/** How long something has lasted by the server's time `nowMs`. */
export const since = (sinceMs, nowMs) => h("span", { title: `Since ${moment(sinceMs)}` }, duration(nowMs - sinceMs));

export const when = (atMs) => h("time.beside", { datetime: new Date(atMs).toISOString() }, moment(atMs));

export const ago = (atMs, nowMs) =>
  h("time", { datetime: new Date(atMs).toISOString(), title: moment(atMs) }, `${duration(nowMs - atMs)} ago`);

const UTC_TIME = /\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d+)?Z/g;

/** The server writes times in UTC, and every page is in the reader's time zone. */
export const localTimes = (text) => text.replace(UTC_TIME, (time) => moment(Date.parse(time)));

/** Return the server's sentences with local times, and with commands set as code. */
export const sentences = (text) => localTimes(text).split(/`(gpuwarden [^`]+)`/).map((part, n) => (n % 2 ? code(part) : part));

export function breakerStat(trippedAtMs, nowMs, whileArmed) {
  if (trippedAtMs == null) return stat("Breaker", "armed", whileArmed);
  return stat("Breaker", "tripped", [ago(trippedAtMs, nowMs), "; it waits for a person"], { alarming: true });
}

/** `describe` gives an entry's `action` and `reason`, and its `subject` if that column is named. */
export function logTable(name, entries, describe, subjectColumn) {
  const row = (entry) => {
    const { action, reason, subject } = describe(entry);
    const badge = h(`span.badge.severity-${ACTION_SEVERITIES[action] ?? "info"}`, null, words(action));
    return { cells: [when(entry.at_ms), badge, ...(subjectColumn ? [subject || null] : []), sentences(reason), entry.by ?? ""] };
  };
  return table(["When", "Event", subjectColumn, "Details", "By"].filter(Boolean), entries.map(row), { name });
}
