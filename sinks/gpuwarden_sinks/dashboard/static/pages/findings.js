import { get } from "../api.js";
import { words } from "../format.js";
import * as p from "../parts.js";

const KINDS = [
  "idle",
  "memory_held",
  "stalled",
  "health",
  "telemetry_fault",
  "node_silent",
  "node_unclaimed",
  "stranded",
  "reclaim",
];

export async function findings({ kind = "", state = "open" }, server) {
  const found = await get("findings", { kind, state });
  const states = [["open", "Open"], ["resolved", "Resolved in the last hour"]];
  const none = state === "open" ? "None is open." : "None resolved in the last hour.";
  return [
    p.heading("Findings", ["The findings of one workload, GPU or node share a line"], p.switcher("State", "state", state, states)),
    p.switcher("Kind", "kind", kind, [["", "All kinds"], ...KINDS.map((each) => [each, words(each)])]),
    p.card(state === "open" ? "Worst first" : "Latest first", {}, p.findingList(found, server.at_ms, none)),
  ];
}
