import { acknowledgeDevice, controls, resetQuarantineBreaker } from "../actions.js";
import { get, optional } from "../api.js";
import * as ui from "../components.js";
import { h } from "../dom.js";
import * as f from "../format.js";
import { causeName, incidentTable, isOpen, isStraggler, lasted, stateBadge } from "../incidents.js";
import { quarantineCard, quarantineStatus } from "../quarantine.js";
import { nodeTarget, silenceControl, silenceNote } from "../silencing.js";

const STEPS_TAKEN = ["quarantined", "condition_set", "cordoned", "evicted", "returned", "left_alone", "refused", "breaker_tripped"];

export async function incident({ id }, { at_ms: nowMs }) {
  const found = await get("incident", { id });
  const { cluster, node } = found;
  const [now, quarantined, all] = await Promise.all([
    optional(get("node", { cluster, node })),
    quarantineStatus(),
    incidentTable({ subject: `${cluster}/${node}` }),
  ]);
  const quarantine = quarantineCard(quarantined, cluster, node);
  const leftInService = isOpen(found) && !isStraggler(found) && !quarantine && quarantined.cluster === cluster;
  const did = [stepsTaken(found), controls(leftInService && resetQuarantineBreaker(quarantined))];
  const target = nodeTarget(cluster, node);
  const facts = [
    stateBadge(found),
    [ui.nodeAnchor(cluster, node), ` in ${cluster}`],
    found.storm && "one of many nodes that failed together",
    silenceNote(target),
  ];
  const cause = found.summary.replace(found.advice, "");
  return [
    ui.heading(`${causeName(found)} on ${node}`, facts, isOpen(found) && controls(silenceControl(target))),
    headline(found),
    ui.card("Cause", {}, h("p.lead", null, ui.sentences(isOpen(found) ? cause : f.pastTense(cause))), faultTable(found, now.devices ?? [])),
    ui.columns(ui.card("What to do", {}, whatToDo(found, quarantine)), ui.card("What gpuwarden did", {}, did)),
    quarantine,
    found.workloads && ui.card("Workloads", {}, workloadTable(found)),
    found.victims && ui.card("Victims", { aside: "holders that the fault kept from working" }, victimTable(found, nowMs)),
    ui.card("Timeline", {}, ui.logTable("timeline", found.timeline ?? [], ({ kind, text }) => ({ action: kind, reason: text }))),
    all && ui.card(`Incidents on ${node}`, {}, all),
  ];
}

function headline(found) {
  const time = ui.stat(isOpen(found) ? "Open for" : "Lasted", lasted(found), ["since ", ui.when(found.since_ms)]);
  const repeats = ui.stat("Earlier incidents", f.number(found.repeats ?? 0), "on this node in 30 days", { alarming: found.repeats > 0 });
  if (isStraggler(found)) return ui.stats(time, repeats);
  const unpriced = found.unpriced_gpus ? `, and ${f.gpus(found.unpriced_gpus)} unpriced` : "";
  const counted = `Each GPU counts only while it was out of work${isOpen(found) ? `, up to ${f.clock(found.updated_at_ms)}` : ""}`;
  return ui.stats(
    ui.stat("Lost", f.cents(found.cost_usd), counted, { alarming: isOpen(found) }),
    ui.stat("GPUs out of work", f.gpus(found.gpus ?? 0), `at the peak, at ${f.hourly(found.cost_usd_per_hour)}${unpriced}`),
    time,
    repeats,
  );
}

function faultTable({ faults = [] }, devices) {
  const row = (fault) => {
    const faulty = fault.cleared_at_ms == null && devices.find(({ device }) => device.uuid === fault.uuid);
    return {
      cells: [
        fault.uuid ? ui.twoLines(f.deviceName(fault), fault.serial ? `serial ${fault.serial}` : fault.uuid) : "The node",
        (fault.evidence ?? fault.codes.map(f.words)).join("; "),
        ui.when(fault.since_ms),
        fault.cleared_at_ms && ui.when(fault.cleared_at_ms),
        f.number(fault.repeats ?? 0),
      ],
      controls: faulty && acknowledgeDevice(faulty),
    };
  };
  return ui.table(["Hardware", "Evidence", "Began", "Cleared", ">Earlier faults"], faults.map(row), { name: "faults" });
}

function whatToDo(found, quarantine) {
  if (isOpen(found)) return h("p.advice", null, ui.sentences(found.advice || "Check the node."));
  return h("p", null, `Every fault has cleared. ${quarantine ? "The node is still in quarantine." : "Check that the work it stopped is running again."}`);
}

function stepsTaken({ timeline = [] }) {
  const steps = timeline.filter(({ kind }) => STEPS_TAKEN.includes(kind));
  if (!steps.length) return h("p", null, "It recorded the incident, and changed nothing in the cluster.");
  return h("ul.steps", null, steps.map(({ at_ms: atMs, text }) => h("li", null, h("span.second", null, ui.when(atMs)), " ", ui.sentences(text))));
}

function workloadTable({ cluster, workloads }) {
  const row = (each) => ({
    cells: [
      ui.twoLines(ui.workloadAnchor(cluster, each.workload), each.workload.kind),
      ui.teamAnchor(each.team),
      f.gpus(each.gpus),
      f.gpus(each.stopped_gpus ?? 0),
      f.hourly(each.cost_usd_per_hour),
    ],
  });
  return ui.table(["Workload", "Team", ">GPUs held", ">Stopped now", ">Price"], workloads.map(row), { name: "workloads" });
}

function victimTable({ cluster, victims, victims_omitted: omitted }, nowMs) {
  const row = (victim) => ({
    cells: [
      ui.twoLines(ui.workloadAnchor(cluster, victim.workload), victim.holder.name),
      ui.nodeAnchor(cluster, victim.node),
      ui.when(victim.from_ms),
      victim.to_ms ? ui.when(victim.to_ms) : "still stopped",
      ui.since(victim.from_ms, victim.to_ms ?? nowMs),
      f.gpus(victim.gpu_share),
      f.hourly(victim.cost_usd_per_hour),
    ],
  });
  const names = ["Holder", "Node", "Stopped", "Until", ">For", ">GPUs", ">Price"];
  return [ui.table(names, victims.map(row), { name: "victims" }), ui.more(omitted, "victim")];
}
