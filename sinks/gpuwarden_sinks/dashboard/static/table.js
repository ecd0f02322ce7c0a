// The one table: it pages long lists, stacks its cells on a phone, and downloads as CSV.

import { button } from "./button.js";
import { saveCsv } from "./csv.js";
import { h } from "./dom.js";
import { MISSING } from "./format.js";
import { everyPage, pager, shownPart } from "./paging.js";

/**
 * Return a table of `rows`, which are `{ key, cells, controls }`.
 *
 * A column whose name starts with `>` holds figures, and is aligned right. `name` names the
 * download. Without `load`, `rows` are all there are, and the table pages them. With it, `rows`
 * are one page from the server, `omitted` more follow, and `load({ offset, limit })` resolves to
 * `{ rows, omitted }` for any other. `parameter` and `size` are as for `pager`. `foot` rows, such as
 * a total, end every page. `download` takes the place of `load` where the server writes the CSV.
 */
export function table(names, rows, { name = "table", load, omitted = 0, parameter, size, foot = [], download } = {}) {
  const isOnePage = load || download;
  const paging = { parameter: parameter ?? (isOnePage ? "offset" : `${name}-offset`), size };
  const shown = isOnePage ? { items: rows, omitted } : shownPart(rows, paging);
  const columns = names.map((each) => ({ label: each.replace(/^>/, ""), figures: each.startsWith(">") }));
  const hasControls = shown.items.some(({ controls }) => [controls].flat(Infinity).some(Boolean));
  const align = ({ figures }) => (figures ? ".right" : "");
  const head = columns.map((column) => h(`th${align(column)}`, { scope: "col" }, column.label));
  const cell = (content, n) =>
    h(`td${align(columns[n])}`, { "data-label": columns[n].label }, h("div", null, content ?? MISSING));
  const row = ({ key, cells, controls }) =>
    h("tr", { key }, cells.map(cell), hasControls && h("td.row-controls", null, h("div.controls", null, controls)));
  const saveCells = async () => saveCsv(name, columns, load ? await everyPage(load) : rows);
  return [
    h(
      "div.scrolls",
      null,
      h(
        "table",
        null,
        h("thead", null, h("tr", null, head, hasControls && h("th", { scope: "col", "aria-label": "Actions" }))),
        h("tbody", null, shown.items.map(row)),
        foot.length > 0 && h("tfoot", null, foot.map(row)),
      ),
    ),
    h("div.table-foot", null, pager(shown.items.length, shown.omitted, paging), button("Download CSV", download ?? saveCells, "quiet")),
  ];
}
