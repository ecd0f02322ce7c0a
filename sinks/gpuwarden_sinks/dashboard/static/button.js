// The one button, and the message that tells what came of pressing it.

import { problem } from "./api.js";
import { h, update } from "./dom.js";

const MESSAGE_MS = 12_000;
let timer;

/** `press` may be async: the button takes no second press meanwhile, and a failure is shown. */
export function button(label, press, look = "plain") {
  const onclick = async ({ currentTarget: pressed }) => {
    if (pressed.working) return;
    pressed.working = true;
    pressed.ariaBusy = "true";
    try {
      await press();
    } catch (error) {
      showMessage(problem(error), { failed: true });
    } finally {
      pressed.working = false;
      pressed.ariaBusy = null;
    }
  };
  return h(`button.${look}`, { type: "button", key: label, onclick }, label);
}

/** A failure stays until it is dismissed. */
export function showMessage(text, { failed = false } = {}) {
  const place = document.getElementById("message");
  const dismiss = () => update(place);
  clearTimeout(timer);
  update(place, h(failed ? "div.failed" : "div", null, h("p", null, text), button("Dismiss", dismiss, "quiet")));
  if (!failed) timer = setTimeout(dismiss, MESSAGE_MS);
}
