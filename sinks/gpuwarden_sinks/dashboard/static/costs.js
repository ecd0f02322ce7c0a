// The figures and the table of a cost report, for the Cost page and a team's page.

import { getSlow, getText } from "./api.js";
import * as ui from "./components.js";
import { saveFile } from "./csv.js";
import { h } from "./dom.js";
import * as f from "./format.js";
import { currentRoute } from "./links.js";
import { askedPeriod, coveredTime, fixedPeriod } from "./period.js";

export const GROUPINGS = { team: "Team", namespace: "Namespace", user: "User", workload: "Workload", model: "Model", cluster: "Cluster" };
const HOUR_MS = 3_600_000;

/** Return the period, cluster and spreading in the address. Links between the two pages keep them. */
export function askedScope() {
  const { cluster, spread_free: spread } = currentRoute().parameters;
  return { ...askedPeriod(), cluster: cluster || null, spread_free: spread && spread !== "false" ? spread : null };
}

/** Return one page of a report, with the `request` that gives the same figures again. */
export async function costReport(scope, nowMs, grouping) {
  const request = { ...fixedPeriod(scope, nowMs), ...grouping, per_cluster: true, cents: true };
  return { clusters: [], ...(await getSlow("cost", { ...request, ...ui.askedPage() })), request };
}

export function scopeSwitchers({ cluster, spread_free: spread }, { clusters, request }) {
  const names = [...new Set([...clusters, cluster].filter(Boolean))];
  return [
    (cluster || names.length > 1) && ui.switcher("Cluster", "cluster", cluster ?? "", [["", "All clusters"], ...names.map((name) => [name, name])]),
    request.by !== "model" && ui.switcher("Free GPUs", "spread_free", spread ?? "", [["", "Free GPUs apart"], ["true", "Spread them"]]),
  ];
}

export function costStats({ total, period, previous_total: before, previous_period: earlier }) {
  // The two periods may cover different times, and then only their rates can be compared.
  const rate = (usd, { covered_ms: ms }) => usd != null && ms > 0 && `, or ${f.cents((usd * HOUR_MS) / ms)}/h`;
  const compared = (name) => [
    h("div", null, `in ${coveredTime(period)}`, rate(total[name], period)),
    before ? [`${f.cents(before[name])} in the ${coveredTime(earlier)} before`, rate(before[name], earlier)] : "No earlier history",
  ];
  const unpriced = total.unpriced_gpu_hours ? `, ${f.number(total.unpriced_gpu_hours, 1)} unpriced` : "";
  const reclaimed = total.released_gpu_hours != null;
  return ui.stats(
    ui.stat("Wasted", f.cents(total.waste_cost_usd), compared("waste_cost_usd"), { alarming: total.waste_gpu_hours > 0 }),
    ui.stat("Spent", f.cents(total.cost_usd), compared("cost_usd")),
    ui.stat("Time wasted", f.number(total.waste_gpu_hours, 1), `of ${f.number(total.gpu_hours, 1)}${unpriced}`, { unit: "GPU-hours" }),
    ui.stat(
      "Verified savings",
      reclaimed ? f.cents(total.saved_usd) : f.MISSING,
      reclaimed ? `${f.number(total.released_gpu_hours, 1)} GPU-hours released` : "Nothing was reclaimed",
    ),
  );
}

/** The rows of a page, the free GPUs and the rest add up to the total. */
export function costTable(report, scope) {
  const { by, rows, rest, omitted, total, previous_total: before, request } = report;
  const columns = figureColumns(report);
  const withCluster = by !== "cluster" && !request.cluster && report.clusters.length > 1;
  const line = (key, label, costs) => ({ key, cells: [label, ...columns.map(([, cell]) => cell(costs))] });
  const row = (each) =>
    line(`${each.cluster}/${each.workload?.kind}/${each.name}/${each.free}`, rowLabel(by, each, scope, withCluster), each);
  const held = rows.filter(({ free }) => !free);
  const foot = [
    ...rows.filter(({ free }) => free).map(row),
    rest && line("rest", "On other pages", rest),
    line("total", h("b", null, "Total"), { current: total, previous: before }),
  ];
  const download = async () => saveFile("cost", [await getText("cost", { ...request, format: "csv" })]);
  const following = Math.max(0, omitted - ui.askedPage().offset);
  const names = [GROUPINGS[by], ...columns.map(([name]) => `>${name}`)];
  return [
    ui.table(names, held.map(row), { omitted: following, foot: foot.filter(Boolean), download }),
    ui.note("Hardware is the part of the waste that faults caused, which is not the holder's doing. ", WASTE_IS_LOW),
    request.spread_free && ui.note("Spent includes a share of each cluster's free GPUs, by the GPU-hours that the row held there."),
  ];
}

export const WASTE_IS_LOW = "Waste counts from the verdict, which takes a whole quiet window, so it is less than the time idle × the hourly rate.";

function rowLabel(by, { name, free, cluster, workload }, scope, withCluster) {
  const place = withCluster && cluster;
  if (workload) return ui.twoLines(ui.workloadAnchor(cluster, workload), ui.dotted(workload.kind, place));
  if (free || !name) return ui.twoLines(free ? "Free GPUs" : "(none)", place);
  return ui.twoLines(by === "team" ? ui.teamAnchor(name, place ? { ...scope, cluster } : scope) : name, place);
}

/** Return `[name, cell]` for each column. A cause has one if it occurred, and hardware always. */
function figureColumns({ total, previous_total: compared, request }) {
  const causes = Object.keys(total.waste_by_cause).filter((cause) => cause === "hardware" || total.waste_by_cause[cause].gpu_hours);
  const now = (cell) => ({ current }) => current && cell(current);
  const before = (name) => ({ previous }) => previous && f.cents(previous[name]);
  const share = ({ current, free }) => {
    const part = current?.gpu_hours && !free ? Math.min(1, current.waste_gpu_hours / current.gpu_hours) : null;
    return ui.meter(part, f.ratio(part), "amber");
  };
  return [
    ["Wasted", now((costs) => h("b", null, f.cents(costs.waste_cost_usd)))],
    ...causes.map((cause) => [f.capitalWords(cause), now((costs) => f.wasted(costs.waste_by_cause[cause]))]),
    ["Share", share],
    ["GPU-hours wasted", now((costs) => f.number(costs.waste_gpu_hours, 1))],
    ["Spent", now((costs) => f.cents(costs.cost_usd))],
    request.spread_free && ["For free GPUs", now(({ spread_usd: usd }) => (usd == null ? null : f.cents(usd)))],
    total.released_gpu_hours != null && ["Saved", now((costs) => (costs.released_gpu_hours == null ? null : f.cents(costs.saved_usd)))],
    compared && ["Wasted before", before("waste_cost_usd")],
    compared && ["Spent before", before("cost_usd")],
  ].filter(Boolean);
}
