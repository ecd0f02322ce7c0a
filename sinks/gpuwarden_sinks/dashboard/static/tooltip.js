// The one tooltip, shared by charts and maps.

import { h, update } from "./dom.js";

const MARGIN = 14;
const tip = document.getElementById("tip");

/** Show a title and rows of `[label, value]` beside a point of the viewport. */
export function showTip(x, y, title, rows) {
  const row = ([label, value]) => h("div", null, h("span", null, label), " ", h("b", null, value));
  update(tip, h("strong", null, title), rows.map(row));
  tip.hidden = false;
  const { width, height } = tip.getBoundingClientRect();
  const left = x + MARGIN + width > innerWidth - MARGIN ? x - MARGIN - width : x + MARGIN;
  tip.style.left = `${Math.max(4, left)}px`;
  tip.style.top = `${Math.max(4, Math.min(y + MARGIN, innerHeight - height - 4))}px`;
}

export function hideTip() {
  tip.hidden = true;
}

addEventListener("hashchange", hideTip);
addEventListener("keydown", (event) => event.key === "Escape" && hideTip());
