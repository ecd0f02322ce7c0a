import { getSlow } from "../api.js";
import { h } from "../dom.js";
import * as f from "../format.js";
import * as ui from "../components.js";

const GROUPINGS = { team: "Team", namespace: "Namespace", workload: "Workload", model: "Model" };

export async function cost({ by = "namespace", hours = 24 }) {
  const report = await getSlow("cost", { by, hours });
  const span = report.period?.covered_ms > 0 && `From ${f.covered(report.period)} of history`;
  return [
    ui.heading("Cost", [span], ui.switcher("Group by", "by", by, Object.entries(GROUPINGS)), ui.spanSwitcher(hours)),
    ui.unlessRefused(report, () =>
      report.total ? [headline(report), breakdown(report)] : ui.empty("Nothing is recorded in this period yet."),
    ),
  ];
}

function headline({ total, previous_total: before, previous_period: earlier }) {
  const compared = (name) =>
    before ? `${f.cents(before[name])} in the ${f.covered(earlier)} before` : "No earlier history";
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

function breakdown({ by, rows, omitted, total, previous_total: compared }) {
  const causes = Object.keys(total.waste_by_cause).filter((cause) => total.waste_by_cause[cause].gpu_hours);
  const row = ({ name, free, cluster, workload, current: now, previous }) => {
    const share = now?.gpu_hours && !free ? Math.min(1, now.waste_gpu_hours / now.gpu_hours) : null;
    return {
      key: `${cluster}/${name}/${free}`,
      cells: [
        workload ? ui.twoLines(ui.workloadAnchor(cluster, workload), workload.kind) : free ? "Free GPUs" : name || "(none)",
        now && h("b", null, f.cents(now.waste_cost_usd)),
        ...causes.map((cause) => now && f.wasted(now.waste_by_cause[cause])),
        ui.meter(share, f.ratio(share), "amber"),
        now && f.number(now.waste_gpu_hours, 1),
        now && f.cents(now.cost_usd),
        now?.released_gpu_hours == null ? null : f.cents(now.saved_usd),
        ...(compared ? [previous && f.cents(previous.waste_cost_usd), previous && f.cents(previous.cost_usd)] : []),
      ],
    };
  };
  const causeNames = causes.map((cause) => `>${f.words(cause).replace(/^./, (first) => first.toUpperCase())}`);
  const names = [GROUPINGS[by], ">Wasted", ...causeNames, ">Share", ">GPU-hours wasted", ">Spent", ">Saved"];
  const table = ui.table(compared ? [...names, ">Wasted before", ">Spent before"] : names, rows.map(row));
  const sums = causes.length > 0 && ui.note(`In all: ${f.byCause(total.waste_by_cause, f.wasted)}.`);
  const blame = causes.includes("hardware") && ui.note("Hardware is the part that faults caused, which is not the holder's doing.");
  return ui.card(`By ${by}`, { aside: "most waste first" }, table, ui.more(omitted, "row"), sums, blame);
}
