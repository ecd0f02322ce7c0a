// The period that a page of history shows: the `hours` up to `until_ms` or now, or a `month`.

import { Refused } from "./api.js";
import { button } from "./button.js";
import { choice, dialog, field } from "./dialog.js";
import { h } from "./dom.js";
import { day, duration, moment } from "./format.js";
import { changeAnchor, changed, currentRoute } from "./links.js";

const MINUTE_MS = 60_000;
const HOUR_MS = 3_600_000;
const SUMMARY_MS = 5 * MINUTE_MS;
const SUMMARY_ARRIVAL_MS = 2 * MINUTE_MS;
const HOURS_MAX = 3660 * 24;
const MONTHS_OFFERED = 14;
const SPANS = [[1, "1 h"], [6, "6 h"], [24, "24 h"], [168, "7 d"], [720, "30 d"]];

/** Return the period in the address, as parameters for a link or for the API. */
export function askedPeriod(defaultHours = 24) {
  const { hours, until_ms: untilMs, month } = currentRoute().parameters;
  if (hours && !(hours > 0 && hours <= HOURS_MAX)) throw new Refused("Give hours in the address as a number above 0, and at most ten years.");
  if (untilMs && !/^\d{12,13}$/.test(untilMs)) throw new Refused("Give until_ms in the address as a Unix time in milliseconds.");
  if (month && !/^20\d\d-(0[1-9]|1[0-2])$/.test(month)) throw new Refused("Give month in the address as a year and month, such as 2026-03.");
  const end = untilMs ? { until_ms: Number(untilMs) } : {};
  return month ? { month, ...end } : { hours: Number(hours || defaultHours), ...end };
}

/**
 * Return the period with a fixed end, which is where history is complete.
 * An hour up to now would lack its last minutes, and steady spend would seem to have dropped.
 */
export function fixedPeriod(period, nowMs) {
  const completeMs = Math.floor((nowMs - SUMMARY_ARRIVAL_MS) / SUMMARY_MS) * SUMMARY_MS;
  if (period.until_ms || (period.month && period.month !== monthOf(completeMs))) return period;
  return { ...period, until_ms: completeMs };
}

/** How much time the `period` of an answer really covers. */
export const coveredTime = (period) => duration(Math.round(period.covered_ms / MINUTE_MS) * MINUTE_MS);

/** Return the facts that a heading gives about the `period` of an answer, which may be absent. */
export function periodFacts(period) {
  if (!period?.covered_ms) return [];
  const asked = duration(period.to_ms - period.from_ms);
  return [
    `${datedMoment(period.first_ms)} to ${datedMoment(period.last_ms)}`,
    period.partial ? h("b", null, `history covers ${coveredTime(period)} of the ${asked} asked for`) : coveredTime(period),
    period.whole_days && "in whole UTC days, as only daily totals are kept this long",
  ];
}

export function periodSwitcher(period, nowMs) {
  const isMoving = !period.month && !period.until_ms;
  const span = ([hours, text]) =>
    changeAnchor(instead({ hours }), text, { "aria-current": isMoving && hours === period.hours && "true" });
  const other = (label, isCurrent, ask) => Object.assign(button(label, ask), { ariaCurrent: isCurrent ? "true" : null });
  const fixed = fixedPeriod(period, nowMs);
  const title = "Fix the period in the address, so that anyone who opens it later sees these figures";
  return [
    h(
      "nav.switcher",
      { "aria-label": "Period" },
      SPANS.map(span),
      other(period.month ? monthName(period.month) : "Month", period.month, () => askForMonth(period, nowMs)),
      other("Dates", !period.month && period.until_ms, () => askForDates(fixed, nowMs)),
    ),
    fixed !== period && changeAnchor(fixed, "Fixed link", { title, class: "beside" }),
  ];
}

/** Return the changes that replace the period in the address, and start each list anew. */
function instead(period) {
  const offsets = Object.keys(currentRoute().parameters).filter((name) => name.endsWith("offset"));
  return { ...Object.fromEntries(offsets.map((name) => [name, ""])), hours: "", until_ms: "", month: "", ...period };
}

function goTo(period) {
  location.hash = changed(instead(period));
}

function askForMonth(period, nowMs) {
  const now = new Date(nowMs);
  const months = Array.from({ length: MONTHS_OFFERED }, (_, n) => monthOf(Date.UTC(now.getUTCFullYear(), now.getUTCMonth() - n)));
  const body = [
    choice("Month", "month", months.map((month) => [month, monthName(month)]), period.month),
    h("p.second", null, "Months begin at midnight UTC, so a bill is the same in every time zone."),
  ];
  dialog({ title: "Show a calendar month", body, confirm: "Show", submit: goTo });
}

function askForDates({ hours = 24, until_ms: untilMs }, nowMs) {
  const local = (atMs) => new Date(atMs - new Date(atMs).getTimezoneOffset() * MINUTE_MS).toISOString().slice(0, 16);
  const time = (label, name, atMs) => field(label, { name, type: "datetime-local", required: true, value: local(atMs) });
  const toMs = untilMs ?? nowMs;
  const submit = ({ from, to }) => {
    const [startMs, endMs] = [Date.parse(from), Date.parse(to)];
    if (!(startMs < endMs)) throw new Refused("The period must end after it starts.");
    goTo({ hours: (endMs - startMs) / HOUR_MS, until_ms: endMs });
  };
  const body = [time("From", "from", toMs - hours * HOUR_MS), time("To", "to", toMs), h("p.second", null, "Times are in your time zone.")];
  dialog({ title: "Show a fixed period", body, confirm: "Show", submit });
}

const monthOf = (atMs) => new Date(atMs).toISOString().slice(0, 7);

const monthName = (month) => new Date(month).toLocaleDateString([], { month: "short", year: "numeric", timeZone: "UTC" });

function datedMoment(atMs) {
  const year = new Date(atMs).getFullYear();
  return year === new Date().getFullYear() ? moment(atMs) : moment(atMs).replace(day(atMs), `$& ${year}`);
}
