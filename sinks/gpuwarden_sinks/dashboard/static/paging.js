// Long lists are shown a page at a time, and the address says which page.

import { Refused } from "./api.js";
import { h } from "./dom.js";
import { number } from "./format.js";
import { changeAnchor, currentRoute } from "./links.js";

export const PAGE_SIZE = 50;
const API_LIMIT_MAX = 1000;

/** Return the `offset` and `limit` of the page that the address asks for, to send to the API. */
export function askedPage({ parameter = "offset", size = PAGE_SIZE } = {}) {
  const text = currentRoute().parameters[parameter] ?? "0";
  if (!/^\d{1,9}$/.test(text)) throw new Refused(`Give ${parameter} in the address as a whole number.`);
  return { offset: Number(text), limit: size };
}

/** Return the asked page of a list that is all here, and how many items follow it. */
export function shownPart(all, paging) {
  const { offset, limit } = askedPage(paging);
  return { items: all.slice(offset, offset + limit), omitted: Math.max(0, all.length - offset - limit) };
}

/** Links to the pages around `length` shown items. `parameter` must end in `offset`. */
export function pager(length, omitted, { parameter = "offset", size } = {}) {
  const { offset, limit } = askedPage({ parameter, size });
  if (!offset && !omitted) return null;
  const link = (to, text) => changeAnchor({ [parameter]: to || "" }, text);
  if (!length) return h("nav.pager", { "aria-label": "Paging" }, "The list ends before this page.", link(0, "Go to its start"));
  const onclick = ({ target }) => target.href && target.closest("section").scrollIntoView();
  return h(
    "nav.pager",
    { "aria-label": "Paging", onclick },
    h("span", null, `${number(offset + 1)} to ${number(offset + length)} of ${number(offset + length + omitted)}`),
    offset > 0 && link(Math.max(0, offset - limit), "Previous"),
    omitted > 0 && link(offset + length, "Next"),
  );
}

/** Return the rows of all pages. `load({ offset, limit })` resolves to `{ rows, omitted }`. */
export async function everyPage(load) {
  const all = [];
  for (;;) {
    const { rows, omitted } = await load({ offset: all.length, limit: API_LIMIT_MAX });
    all.push(...rows);
    if (!omitted || !rows.length) return all;
  }
}
