// Each verdict has a shape as well as a colour, the same on the map, in legends and in tables.

import { svg } from "./dom.js";

function square(x, y, size) {
  const r = size > 8 ? size / 5 : 0;
  const side = size - 2 * r;
  if (!r) return `M${x} ${y}h${side}v${side}h${-side}z`;
  return (
    `M${x + r} ${y}h${side}q${r} 0 ${r} ${r}v${side}q0 ${r} ${-r} ${r}` +
    `h${-side}q${-r} 0 ${-r} ${-r}v${-side}q0 ${-r} ${r} ${-r}z`
  );
}

/** Each returns the path of a mark in the square at `x`, `y` with the side `s`. */
export const SHAPES = {
  busy: square,
  idle: (x, y, s) => `M${x} ${y + s / 2}a${s / 2} ${s / 2} 0 1 0 ${s} 0a${s / 2} ${s / 2} 0 1 0 ${-s} 0z`,
  stalled: (x, y, s) => `M${x + s / 2} ${y}l${s / 2} ${s}h${-s}z`,
  warming: (x, y, s) => `M${x} ${y + s / 2}h${s}v${s / 2}h${-s}z`,
  unknown: (x, y, s) => `M${x + s / 2} ${y}l${s / 2} ${s / 2}l${-s / 2} ${s / 2}l${-s / 2} ${-s / 2}z`,
  free: (x, y, s) => square(x + 0.5, y + 0.5, s - 1),
  gap: (x, y, s) => square(x + 1, y + 1, s - 2),
  silent: (x, y, s) => `M${x} ${y + s * 0.4}h${s}v${s * 0.2}h${-s}z`,
  fault: (x, y, s) => `M${x + s * 0.2} ${y + s * 0.2}l${s * 0.6} ${s * 0.6}m0 ${-s * 0.6}l${-s * 0.6} ${s * 0.6}`,
};

export const symbolPath = (shape, d) => svg(`path.mark.mark-${shape}`, { d });

/** Return one mark as an icon, crossed out if the GPU has a fault. */
export function mark(shape, size = 11, faulty = false) {
  const paths = [shape, faulty && "fault"].filter(Boolean);
  return svg(
    "svg.icon",
    { width: size, height: size, "aria-hidden": "true" },
    paths.map((each) => symbolPath(each, SHAPES[each](0, 0, size))),
  );
}
