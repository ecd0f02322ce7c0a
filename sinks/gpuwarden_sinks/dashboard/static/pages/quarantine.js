import { controls, release, resetQuarantineBreaker } from "../actions.js";
import { LOG_LENGTH_MAX, get } from "../api.js";
import * as ui from "../components.js";
import { h } from "../dom.js";
import * as f from "../format.js";
import { incidentLink } from "../links.js";
import { waitsFor } from "../quarantine.js";

export async function quarantine(_, { at_ms: nowMs }) {
  const status = await get("quarantine", { limit: LOG_LENGTH_MAX });
  const { cluster, nodes, log } = status;
  const row = (held) => ({
    key: held.node,
    cells: [
      ui.nodeAnchor(cluster, held.node),
      held.incident ? h("a", { href: incidentLink(held.incident) }, held.reason) : held.reason,
      held.steps.join(", ") || null,
      ui.since(held.since_ms, nowMs),
      waitsFor(held),
    ],
    controls: release(held),
  });
  const table = () => ui.table(["Node", "Entered because", "Steps taken", ">For", "Waits for"], nodes.map(row), { name: "nodes" });
  const about = (entry) => ({ ...entry, subject: entry.node && ui.nodeAnchor(cluster, entry.node) });
  return [
    ui.heading("Quarantine", [`Cluster ${cluster}`, status.paused], controls(resetQuarantineBreaker(status))),
    headline(status, nowMs),
    ui.card("Nodes in quarantine", {}, nodes.length ? table() : ui.empty("No node is in quarantine.")),
    log.length > 0 && ui.card("Quarantine log", {}, ui.logTable("log", log, about, "Node")),
  ];
}

function headline({ steps, nodes, breaker_tripped_at_ms: trippedAtMs, breaker_limit: limit }, nowMs) {
  const turnOn = ["To turn it on, set ", ui.code("quarantine.cordon = true")];
  return ui.stats(
    ui.stat("Quarantine", steps.length ? "on" : "off", steps.length ? `Steps: ${steps.join(", ")}` : turnOn),
    ui.stat("Nodes", f.number(nodes.length), "out of service"),
    ui.breakerStat(trippedAtMs, nowMs, `It allows ${f.counted(limit, "node")}`),
  );
}
