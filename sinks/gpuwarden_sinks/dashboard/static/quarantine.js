// What the pages of a node and of an incident say about the node's quarantine.

import { controls, release } from "./actions.js";
import { get, optional } from "./api.js";
import * as ui from "./components.js";
import { h } from "./dom.js";

/** The server's sentence names the command that acknowledges. Here that is a button. */
export const waitsFor = (held) =>
  ui.sentences(held.waits_for.replace(/run `gpuwarden ack [^`]*`/, held.release_refusal ? "acknowledge the fault" : "return it to service"));

export const quarantineStatus = () => optional(get("quarantine", { limit: 1 }));

/** Return a card if the node is in quarantine, and otherwise null. */
export function quarantineCard(status, cluster, node) {
  const held = (cluster ?? status.cluster) === status.cluster && status.nodes?.find((each) => each.node === node);
  if (!held) return null;
  const aside = ["since ", ui.when(held.since_ms)];
  return ui.card("In quarantine", { aside }, h("p", null, waitsFor(held)), controls(release(held)));
}
