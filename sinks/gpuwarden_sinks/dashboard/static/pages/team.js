import { Refused, getSlow } from "../api.js";
import * as ui from "../components.js";
import { askedScope, costReport, costStats, costTable, scopeSwitchers } from "../costs.js";
import { h } from "../dom.js";
import * as f from "../format.js";
import { pageLink } from "../links.js";
import { askedPeriod, fixedPeriod, periodFacts, periodSwitcher } from "../period.js";
import { spendCard, wasteCard } from "../trends.js";

const CAUSES = {
  idle: "The GPUs were held, and did nothing.",
  stalled: "The GPUs looked busy, and did no work.",
  never_used: "The holder ended without ever using its GPUs.",
  hardware: "A fault stopped the GPUs. The team is not to blame.",
};

export async function team({ team: name }, { at_ms: nowMs }) {
  if (!name) throw new Refused("The address names no team. Choose one on the Cost page.");
  const [period, scope] = [askedPeriod(), askedScope()];
  const [report, history] = await Promise.all([
    costReport(scope, nowMs, { by: "workload", team: name }),
    getSlow("history/fleet", { ...fixedPeriod(period, nowMs), cluster: scope.cluster, team: name }),
  ]);
  const allTeams = h("a", { href: pageLink("cost", { by: "team", ...scope }) }, "All teams");
  const figures = () => [
    costStats(report),
    ui.columns(spendCard(history, scope.spread_free && ui.note("This leaves out the share of free GPUs.")), wasteCard(history)),
    ui.card("Waste by cause", {}, causeTable(report.total)),
    ui.card("Workloads", { aside: "most waste first" }, costTable(report, scope)),
  ];
  const nothing = "No team of this name held a GPU in this period. Check the name, or choose a longer period.";
  return [
    ui.heading(`Team ${name}`, [allTeams, ...periodFacts(report.period)], periodSwitcher(period, nowMs)),
    h("div.heading.choices", { key: "choices" }, scopeSwitchers(scope, report)),
    ui.unlessRefused(report, () => (report.total ? figures() : ui.empty(nothing))),
  ];
}

function causeTable({ waste_by_cause: causes, gpu_hours: held }) {
  const row = ([cause, { gpu_hours: hours, cost_usd: usd }]) => {
    const share = held ? hours / held : null;
    const cells = [ui.twoLines(f.capitalWords(cause), CAUSES[cause]), h("b", null, f.cents(usd)), f.number(hours, 1), ui.meter(share, f.ratio(share), "amber")];
    return { key: cause, cells };
  };
  return ui.table(["Cause", ">Wasted", ">GPU-hours", ">Share of time held"], Object.entries(causes).map(row), { name: "waste-by-cause" });
}
