import { get } from "../api.js";
import { findingList } from "../findings.js";
import { words } from "../format.js";
import * as ui from "../components.js";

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
  const page = ui.askedPage();
  const found = await get("findings", { kind, state, ...page });
  const states = [["open", "Open"], ["resolved", "Resolved in the last hour"]];
  const none = state === "open" ? "No findings are open." : "No findings were resolved in the last hour.";
  return [
    ui.heading("Findings", ["Grouped by workload, GPU or node"], ui.switcher("State", "state", state, states)),
    ui.switcher("Kind", "kind", kind, [["", "All kinds"], ...KINDS.map((each) => [each, words(each)])]),
    ui.card(state === "open" ? "Worst first" : "Latest first", {}, (found.groups.length > 0 || !page.offset) && findingList(found, server.at_ms, none), ui.pager(found.groups.length, found.omitted)),
  ];
}
