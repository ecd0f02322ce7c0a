import { get, getSlow } from "../api.js";
import { chart } from "../chart.js";
import { h } from "../dom.js";
import { findingList } from "../findings.js";
import * as f from "../format.js";
import { pageLink, served } from "../links.js";
import { fleetMap } from "../map.js";
import * as ui from "../components.js";

const HOURS_PER_MONTH = 730;

export async function overview({ hours = 24 }) {
  const [status, map, history] = await Promise.all([
    get("status", { limit: 8 }),
    get("map"),
    getSlow("history/fleet", { hours }),
  ]);
  if (!status.nodes) return noNodes();
  const facts = [
    status.clusters.length > 3 ? f.counted(status.clusters.length, "cluster") : status.clusters.join(", "),
    `${f.counted(status.totals.devices, "device")} on ${f.counted(status.nodes - status.silent_nodes, "node")}`,
    status.silent_nodes && f.counted(status.silent_nodes, "silent node"),
  ];
  const allFindings = h("a", { href: pageLink("findings") }, "All findings");
  const findings = { ...status.findings, groups: status.findings.groups.slice(0, 5), omitted: 0 };
  return [
    ui.heading("Overview", facts, ui.spanSwitcher(hours)),
    headline(status),
    ui.columns(wasteCard(history), idleCard(history)),
    ui.card("Fleet map", { aside: "one mark for each device" }, fleetMap(map, status.verdicts)),
    ui.columns(
      ui.card("Top offenders", { aside: h("a", { href: pageLink("cost", { by: "workload" }) }, "Cost over time") }, offenders(status)),
      ui.card("Open findings", { aside: allFindings }, findingList(findings, status.server.at_ms, "Nothing needs attention.")),
    ),
  ];
}

function noNodes() {
  const start = ["Start ", ui.code("gpuwarden agent"), " on a GPU node, or check it with ", ui.code("gpuwarden doctor"), "."];
  return [ui.heading("Overview"), ui.card("No node has reported yet", {}, ui.empty(start))];
}

function headline({ totals, verdicts, health, severities }) {
  const tally = (counts, names) =>
    names.filter((name) => counts[name]).map((name) => `${f.number(counts[name])} ${name}`).join(", ");
  const wasted = totals.waste_cost_usd_per_hour;
  const monthly = wasted == null ? "Set prices to see dollars" : `${f.wholeDollars(wasted * HOURS_PER_MONTH)} a month at this rate`;
  const unpriced = (count) => (count && wasted != null ? `, and ${f.number(count)} unpriced` : "");
  const causes = f.byCause(totals.waste_by_cause, f.wastedNow);
  const spend = totals.cost_usd_per_hour;
  return ui.stats(
    ui.stat("Wasted now", f.dollars(wasted), [causes && h("div", null, causes), monthly + unpriced(totals.wasted_unpriced)], {
      unit: wasted != null && "/h",
      alarming: totals.wasted > 0,
    }),
    ui.stat("Idle ratio", f.ratio(totals.idle_ratio), `${f.number(totals.idle)} of ${f.counted(totals.allocated, "held device")}`),
    ui.stat("Fleet cost", f.dollars(spend), `${f.number(verdicts.free)} free, ${f.number(verdicts.stalled)} stalled${unpriced(totals.unpriced)}`, {
      unit: spend != null && "/h",
    }),
    ui.stat("Unhealthy GPUs", f.number(health.CRIT + health.HOT + health.WARN), tally(health, ["CRIT", "HOT", "WARN"]) || "All are OK"),
    ui.stat(
      "Open findings",
      f.number(Object.values(severities).reduce((a, b) => a + b)),
      tally(severities, ["critical", "warning"]) || "None is urgent",
    ),
  );
}

function wasteCard(history) {
  if (history.error) return ui.card("Waste over time", {}, ui.empty(history.error));
  const { total, period } = history;
  const priced = total.waste_cost_usd != null;
  const sum = priced ? f.cents(total.waste_cost_usd) : `${f.number(total.waste_gpu_hours, 1)} GPU-hours`;
  const measure = priced
    ? { name: "Dollars wasted an hour", values: history.waste_cost_usd_per_hour }
    : { name: "Wasted GPUs", values: history.wasted_gpus };
  return ui.card(
    "Waste over time",
    { aside: period.covered_ms > 0 && `${sum} in ${f.covered(period)}` },
    chart(history, {
      label: "Waste over time",
      series: [{ ...measure, tone: "amber", area: true }],
      format: priced ? f.hourly : (gpus) => f.number(gpus, 1),
      axis: (tick) => (priced ? `$${tick.toLocaleString("en-US")}/h` : String(tick)),
    }),
    total.waste_gpu_hours > 0 && ui.note(`By cause: ${f.byCause(total.waste_by_cause, f.wasted)}.`),
  );
}

function idleCard(history) {
  const draw = () =>
    chart(history, {
      label: "Idle ratio over time",
      series: [{ name: "Share of held devices that are idle", values: history.idle_ratio, tone: "blue", area: true }],
      format: f.ratio,
      top: 0.1,
    });
  return ui.card("Idle ratio over time", {}, ui.unlessRefused(history, draw));
}

function offenders({ offenders: found, offenders_omitted: omitted, server }) {
  if (!found.length) return ui.empty("No held GPU is wasted.");
  const row = (o) => ({
    key: o.page,
    cells: [
      ui.twoLines(
        h("a", { href: served(o.page) }, f.workloadName(o.workload)),
        [o.workload.kind, o.team, f.shortModel(o.model)].filter(Boolean).join(" · "),
      ),
      ui.twoLines(`${f.number(o.wasted)} of ${f.number(o.devices)}`, Object.keys(o.waste_by_cause).sort().join(", ")),
      f.duration(server.at_ms - o.wasted_since_ms),
      h("b", null, f.hourly(o.waste_cost_usd_per_hour)),
    ],
  });
  return [ui.table(["Workload", ">Devices", ">For", ">Waste"], found.map(row)), ui.more(omitted, "workload")];
}
