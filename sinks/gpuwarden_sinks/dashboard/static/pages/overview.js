import { get, getSlow } from "../api.js";
import { chart } from "../chart.js";
import { WASTE_IS_LOW } from "../costs.js";
import { h } from "../dom.js";
import { findingList } from "../findings.js";
import * as f from "../format.js";
import { openIncidents } from "../incidents.js";
import { pageLink, served } from "../links.js";
import { fleetMap } from "../map.js";
import { askedPeriod, fixedPeriod, periodSwitcher } from "../period.js";
import { wasteCard } from "../trends.js";
import * as ui from "../components.js";

const HOURS_PER_MONTH = 730;
const FINDINGS_SHOWN = 5;
const OFFENDERS = { parameter: "offset", size: 8 };

export async function overview(_, { at_ms: nowMs }) {
  const period = askedPeriod();
  const [status, findings, map, history, incidents] = await Promise.all([
    get("status", ui.askedPage(OFFENDERS)),
    get("findings", { limit: FINDINGS_SHOWN }),
    get("map"),
    getSlow("history/fleet", fixedPeriod(period, nowMs)),
    openIncidents(),
  ]);
  if (!status.nodes) return noNodes(status.server);
  const facts = [
    status.clusters.length > 3 ? f.counted(status.clusters.length, "cluster") : status.clusters.join(", "),
    `${f.counted(status.totals.devices, "device")} on ${f.counted(status.nodes - status.silent_nodes, "node")}`,
    status.stale_nodes && h("b", null, `${f.number(status.stale_nodes)} with old readings`),
    status.silent_nodes && h("a", { href: pageLink("findings", { kind: "node_silent" }) }, f.counted(status.silent_nodes, "silent node")),
  ];
  const causes = history.total?.waste_gpu_hours > 0 && ui.note(`By cause: ${f.byCause(history.total.waste_by_cause, f.wasted)}.`);
  const costLink = h("a", { href: pageLink("cost", { by: "workload", ...period }) }, "Cost over time");
  const findingsLink = h("a", { href: pageLink("findings") }, findings.omitted ? `All ${f.number(FINDINGS_SHOWN + findings.omitted)}` : "All findings");
  const whenEmpty = (text) => (isLive(status) ? text : "None is known yet.");
  return [
    ui.heading("Overview", facts, periodSwitcher(period, nowMs)),
    incidents,
    isLive(status) ? headline(status) : unknownHeadline(),
    ui.columns(wasteCard(history, causes), idleCard(history)),
    ui.card("Fleet map", { aside: "one mark for each device" }, fleetMap(map, status.verdicts)),
    ui.columns(
      ui.card("Top offenders", { aside: costLink }, offenders(status, whenEmpty("No held GPU is wasted."))),
      ui.card("Open findings", { aside: findingsLink }, findingList(findings, nowMs, whenEmpty("Nothing needs attention."))),
    ),
  ];
}

const isLive = ({ server, nodes, silent_nodes: silent }) => server.caught_up && nodes > silent;

function noNodes(server) {
  if (!server.caught_up) return [ui.heading("Overview"), unknownHeadline()];
  const start = ["Start ", ui.code("gpuwarden agent"), " on a GPU node, or check it with ", ui.code("gpuwarden doctor"), "."];
  return [ui.heading("Overview"), ui.card("No node has reported yet", {}, ui.empty(start))];
}

/** Zeros from the past, or from a part of the fleet, would read as good news. */
function unknownHeadline() {
  const labels = ["Wasted now", "Idle ratio", "Fleet cost", "Unhealthy GPUs", "Open findings"];
  return ui.stats(labels.map((label) => ui.stat(label, f.MISSING, "No current readings")));
}

function headline({ totals, verdicts, health, group_severities: severities }) {
  const tally = (counts, names) =>
    names.filter((name) => counts[name]).map((name) => `${f.number(counts[name])} ${name}`).join(", ");
  const linked = (count, noun, parameters) =>
    count ? h("a", { href: pageLink("findings", parameters), "aria-label": f.counted(count, noun) }, f.number(count)) : "0";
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
    ui.stat(
      "Unhealthy GPUs",
      linked(health.CRIT + health.HOT + health.WARN, "unhealthy GPU", { kind: "health" }),
      tally(health, ["CRIT", "HOT", "WARN"]) || "All are OK",
    ),
    ui.stat(
      "Open findings",
      linked(Object.values(severities).reduce((a, b) => a + b), "open finding"),
      tally(severities, ["critical", "warning"]) || "None is urgent",
    ),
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

function offenders(status, whenEmpty) {
  const row = (o) => ({
    key: o.page,
    cells: [
      ui.twoLines(
        h("a", { href: served(o.page) }, f.workloadName(o.workload)),
        ui.dotted(o.workload.kind, ui.teamAnchor(o.team, askedPeriod()), f.shortModel(o.model)),
      ),
      ui.twoLines(`${f.number(o.wasted)} of ${f.number(o.devices)}`, Object.keys(o.waste_by_cause).sort().map(f.words).join(", ")),
      ui.since(o.wasted_since_ms, status.server.at_ms),
      h("b", null, f.hourly(o.waste_cost_usd_per_hour)),
    ],
  });
  const pageOf = (answer) => ({ rows: answer.offenders.map(row), omitted: answer.offenders_omitted });
  const { rows, omitted } = pageOf(status);
  if (!rows.length && !ui.askedPage(OFFENDERS).offset) return ui.empty(whenEmpty);
  const load = async (page) => pageOf(await get("status", page));
  return [ui.table(["Workload", ">Devices", ">For", ">Waste"], rows, { name: "offenders", load, omitted, ...OFFENDERS }), ui.note(WASTE_IS_LOW)];
}
