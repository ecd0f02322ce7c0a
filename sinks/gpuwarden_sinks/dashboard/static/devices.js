// What the node and workload pages share: devices now, their evidence, and their history.

import { acknowledgeDevice } from "./actions.js";
import { chart } from "./chart.js";
import { h } from "./dom.js";
import * as f from "./format.js";
import { changed } from "./links.js";
import { coveredTime } from "./period.js";
import * as ui from "./components.js";

/** The API gives this many devices at a time, the worst first. */
export const DEVICE_PAGING = { parameter: "devices-offset", size: 256 };
const EVIDENCE_PAGING = { parameter: "evidence-offset", size: 16 };
const WHY_NOT_TIME_BY_RATE =
  "Wasted dollars can be less than time × rate: the first window of each idle or stalled spell is not counted, because the verdict " +
  "needs it. Nor is time without readings, or the last few minutes, which are not in history yet.";

const keyOf = ({ node, uuid, instance }) => `${node}/${uuid}/${instance ?? ""}`;
const place = ({ node, device }) => keyOf({ node, ...device });

export function selectionStats({ totals }, history) {
  const span = history.error || !history.period.covered_ms ? null : coveredTime(history.period);
  const wasted = totals.waste_cost_usd_per_hour;
  const withCauses = (whole, causes) => [`of ${whole}`, causes && h("div", null, causes)];
  const now = withCauses(f.hourly(totals.devices ? totals.cost_usd_per_hour : 0), f.byCause(totals.waste_by_cause, f.wastedNow));
  const { total } = history;
  const figures = ui.stats(
    ui.stat("Wasted now", f.dollars(totals.devices ? wasted : 0), now, {
      unit: wasted != null && "/h",
      alarming: totals.wasted > 0,
    }),
    ui.stat("Idle now", f.number(totals.idle), `of ${f.counted(totals.allocated, "held device")}`),
    span && [
      ui.stat(`Wasted in ${span}`, f.cents(total.waste_cost_usd), withCauses(f.cents(total.cost_usd), f.byCause(total.waste_by_cause, f.wasted))),
      ui.stat(`Time wasted in ${span}`, f.number(total.waste_gpu_hours, 1), `of ${f.number(total.gpu_hours, 1)}`, {
        unit: "GPU-hours",
      }),
    ],
  );
  return h("div", null, figures, span && (totals.wasted > 0 || total.waste_gpu_hours > 0) && ui.note(WHY_NOT_TIME_BY_RATE));
}

/** Charts of the mean of all devices, or of the one that the address names. */
export function historyCards(history, chosenKey) {
  if (history.error) return ui.card("History", {}, ui.empty(history.error));
  const chosen = history.devices.find((device) => keyOf(device) === chosenKey);
  const readings = chosen?.readings ?? history.mean;
  const devices = history.devices.length + history.devices_omitted;
  const aside = chosen
    ? [`${chosen.node} ${f.deviceName(chosen)} · `, h("a", { href: changed({ device: "" }) }, "show all")]
    : devices > 1 && `mean of ${f.number(devices)} devices`;
  const capacityMib = Math.max(0, ...(chosen ? [chosen] : history.devices).map((d) => d.memory_total_mib));
  const memoryGib = readings.memory_used_mib.map((mib) => (mib == null ? null : mib / 1024));
  const utilization = chart(history, {
    label: "GPU util and Real Util over time",
    series: [
      { name: "GPU util: a kernel was running", values: readings.gpu_util_percent, tone: "gray", dashed: true },
      { name: "Real Util: work was done", values: readings.real_util_percent, tone: "blue", area: true },
    ],
    format: f.percent,
    top: 100,
  });
  const memory = chart(history, {
    label: "Memory in use over time",
    series: [{ name: "Memory in use", values: memoryGib, tone: "teal", area: true }],
    format: (gib) => `${f.number(gib, 1)} GiB`,
    axis: (gib) => `${gib} GiB`,
    top: capacityMib / 1024,
  });
  const cards = ui.columns(ui.card("GPU util against Real Util", { aside }, utilization), ui.card("Memory", { aside }, memory));
  return h("div.device-charts", null, cards);
}

export function deviceCard({ devices, omitted }, { withNode, loadDevices }) {
  if (!devices.length && !ui.askedPage(DEVICE_PAGING).offset) return ui.card("Devices", {}, ui.empty("It holds no GPU now."));
  const names = [
    ...(withNode ? ["Node"] : []),
    ...["Device", "Verdict", "Holder", "Class", "GPU util", "Real Util", "Memory", ">Power", ">Temp."],
  ];
  const row = (each) => ({
    key: place(each),
    cells: [...(withNode ? [nodeCell(each)] : []), ...deviceCells(each, withNode)],
    // The instances of a MIG GPU share its fault.
    controls: each === devices.find(({ device }) => device.uuid === each.device.uuid) && acknowledgeDevice(each),
  });
  const load = async (page) => {
    const found = await loadDevices(page);
    return { rows: found.devices.map(row), omitted: found.omitted };
  };
  const estimated = devices.some(({ device }) => device.real_util_estimated);
  return ui.card(
    "Devices",
    { aside: devices.every(({ silent }) => silent) ? "the last readings before it went silent" : "latest readings" },
    ui.table(names, devices.map(row), { name: "devices", load: loadDevices && load, omitted, ...DEVICE_PAGING }),
    estimated && ui.note("≈ marks an estimate: the source has no SM activity."),
  );
}

const verdictBadge = ({ silent, device }) => ui.verdictBadge(silent ? "silent" : device.verdict);

const nodeCell = ({ cluster, node, source }) =>
  h("span.beside", null, ui.nodeAnchor(cluster, node), ui.sourcePill(source));

function deviceCells(each, withNode) {
  const { cluster, device: d } = each;
  const link = h("a", { href: changed({ device: place(each) }), title: `Chart ${d.uuid}` }, f.deviceName(d));
  const holder = ({ holder: { name, user }, workload }) =>
    withNode
      ? h("div", null, name)
      : h("div", null, ui.workloadAnchor(cluster, workload), " ", h("span.second", null, user || (name !== workload.name && name)));
  const share = (value) => (value == null ? null : value / 100);
  const memory = d.memory_used_mib == null ? f.MISSING : `${f.gib(d.memory_used_mib)} / ${f.gib(d.memory_total_mib)} GiB`;
  return [
    h("span.beside", null, link, ui.healthBadge(d.health)),
    verdictBadge(each),
    d.holdings?.map(holder),
    d.verdict === "free" ? null : ui.classBadge(d.workload_class),
    ui.meter(share(d.gpu_util_percent), f.percent(d.gpu_util_percent), "gray"),
    ui.meter(share(d.real_util_percent), `${d.real_util_estimated ? "≈" : ""}${f.percent(d.real_util_percent)}`),
    ui.meter(d.memory_total_mib && d.memory_used_mib != null ? d.memory_used_mib / d.memory_total_mib : null, memory, "teal"),
    f.withUnit(d.power_watts, "W"),
    f.withUnit(d.temperature_celsius, "°C"),
  ];
}

export function evidenceCard({ devices }, { withNode }) {
  const held = devices.filter(({ device }) => device.verdict !== "free");
  if (!held.length) return null;
  const busyLast = held.toSorted((a, b) => (a.device.verdict === "busy") - (b.device.verdict === "busy"));
  const { items, omitted } = ui.shownPart(busyLast, EVIDENCE_PAGING);
  const shown = items.map((each) => evidence(each, withNode));
  return ui.card("Why these verdicts", {}, shown, ui.pager(items.length, omitted, EVIDENCE_PAGING));
}

function evidence(each, withNode) {
  const { node, device, why, checks } = each;
  const row = (check) => ({
    cells: [
      check.towards === "any" ? "any verdict" : check.towards,
      check.name,
      f.exactRatio(check.value),
      `${check.comparison === "<" ? "under" : "at least"} ${f.exactRatio(check.threshold)}`,
      check.met == null ? "unknown" : check.met ? "yes" : "no",
    ],
  });
  const { policy } = device;
  return h(
    "details",
    { key: place(each) },
    h("summary", null, verdictBadge(each), `${withNode ? `${node} ` : ""}${f.deviceName(device)}`),
    h("p", null, why),
    checks.length > 0 && ui.table(["To be", "Mean of", ">Is", "Must be", "Met"], checks.map(row), { name: "checks" }),
    policy && ui.note(`Policy ${policy.name}: a warning after ${f.duration(policy.warn_after_seconds * 1000)} as idle.`),
  );
}
