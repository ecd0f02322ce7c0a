// The one dialog. It lives outside the page, so a refresh never disturbs what is being typed.

import { problem } from "./api.js";
import { button } from "./button.js";
import { h, update } from "./dom.js";

/**
 * Ask before doing something. `submit` gets the values of the fields in `body`, by name.
 * If it fails, the dialog stays open and says why.
 */
export function dialog({ title, body, confirm, submit }) {
  const failure = h("div");
  const confirming = h("button.primary", null, confirm);
  const cancel = button("Cancel", () => element.close());
  const onsubmit = async (event) => {
    event.preventDefault();
    confirming.disabled = cancel.disabled = true;
    try {
      await submit(Object.fromEntries(new FormData(event.target)));
      element.close();
    } catch (error) {
      update(failure, h("p.refused", { role: "alert" }, problem(error)));
      confirming.disabled = cancel.disabled = false;
      // Escape may have closed it meanwhile, and a failure must not go unseen.
      if (!element.isConnected) open();
    }
  };
  const form = h("form", { onsubmit }, h("h2", null, title), body, failure, h("div.controls", null, cancel, confirming));
  const element = h("dialog", { "aria-label": title }, form);
  const open = () => document.body.appendChild(element).showModal();
  element.addEventListener("close", () => element.remove());
  open();
}

// A question about one page must not be answered over another.
addEventListener("hashchange", () => document.querySelector("dialog")?.close());

export const field = (label, properties) => h("label.field", null, h("span", null, label), h("input", properties));

/** `choices` are `[value, label]`. */
export function choice(label, name, choices, chosen) {
  const option = ([value, text]) => h("option", { value, selected: value === chosen }, text);
  return h("label.field", null, h("span", null, label), h("select", { name }, choices.map(option)));
}
