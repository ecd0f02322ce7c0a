// Remembers how far each entry of the browser's history was scrolled. The browser would restore
// that before the page has been drawn, and so lose it.

history.scrollRestoration = "manual";

const positions = new Map();
let entry = currentEntry();

function currentEntry() {
  if (!history.state) history.replaceState(`${Date.now()} ${Math.random()}`, "");
  return history.state;
}

/** Call this when the address has changed. It returns where that entry was left, if it was. */
export function enterAddress() {
  positions.set(entry, scrollY);
  entry = currentEntry();
  return positions.get(entry);
}
