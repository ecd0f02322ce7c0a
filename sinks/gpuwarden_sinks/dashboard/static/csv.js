// Saves a table as CSV. The file is made from the cells on the screen, so the two cannot differ.

import { h } from "./dom.js";
import { MISSING } from "./format.js";
import { currentRoute } from "./links.js";

const FIGURE = /^(?<minus>−?)(?<dollar>\$?)(?<digits>\d[\d,]*(?:\.\d+)?)(?<hourly>\/h)?$/;
// A spreadsheet runs a cell that starts like this, unless an apostrophe marks it as text.
const FORMULA = /^\s*[=+\-@]/;
// Without this mark, Excel reads the file in the local code page.
const UTF8_MARK = "\uFEFF";

export function saveCsv(name, columns, rows) {
  const texts = rows.map(({ cells }) => cells.map(cellText));
  const head = columns.map(({ label, figures }, n) => quoted(label + (figures ? unit(texts.map((row) => row[n])) : "")));
  const line = (row) => row.map((text, n) => (columns[n].figures && plainNumber(text)) || quoted(text));
  const content = [head, ...texts.map(line)].map((fields) => `${fields.join(",")}\r\n`);
  saveFile(name, content);
}

export function saveFile(name, content) {
  const href = URL.createObjectURL(new Blob([UTF8_MARK, ...content], { type: "text/csv" }));
  h("a", { href, download: fileName(name) }).click();
  URL.revokeObjectURL(href);
}

/** The name has the page's period and grouping, so that two downloads can be told apart. */
function fileName(name) {
  const chosen = Object.entries(currentRoute().parameters).filter(([key]) => !key.endsWith("offset"));
  return `${["gpuwarden", name, ...chosen.flat()].join("-").replace(/[^\w.]+/g, "-").slice(0, 150)}.csv`;
}

function cellText(content) {
  const cell = h("div", null, [content].flat(Infinity).map((each) => each?.cloneNode?.(true) ?? each));
  // "5 min ago" would be wrong by the time that the file is read.
  for (const time of cell.querySelectorAll("time")) time.replaceWith(time.dateTime);
  for (const part of cell.querySelectorAll("div + div, * + .badge, * + .pill")) part.before("; ");
  return cell.textContent === MISSING ? "" : cell.textContent.trim();
}

/** Dollars become plain numbers that a spreadsheet can add, and the heading gets their unit. */
function unit(texts) {
  const money = texts.map((text) => text.match(FIGURE)?.groups).find((figure) => figure?.dollar);
  if (!money) return "";
  return money.hourly ? " (USD/h)" : " (USD)";
}

function plainNumber(text) {
  const figure = text.match(FIGURE)?.groups;
  return figure && (figure.minus ? "-" : "") + figure.digits.replaceAll(",", "");
}

const quoted = (text) => `"${FORMULA.test(text) ? "'" : ""}${text.replaceAll('"', '""')}"`;
