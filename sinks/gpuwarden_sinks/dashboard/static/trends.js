// Charts of spend and waste over time, for the fleet or a team.

import { chart } from "./chart.js";
import * as ui from "./components.js";
import * as f from "./format.js";
import { coveredTime } from "./period.js";

const WASTE = { title: "Waste", tone: "amber", usd: "waste_cost_usd", hours: "waste_gpu_hours", gpus: "wasted_gpus", verb: "wasted" };
const SPEND = { title: "Spend", tone: "blue", usd: "cost_usd", hours: "gpu_hours", gpus: "allocated_gpus", verb: "spent" };

export const wasteCard = (history, ...notes) => trendCard(WASTE, history, notes);

export const spendCard = (history, ...notes) => trendCard(SPEND, history, notes);

/** Without prices, it charts GPUs instead of dollars. */
function trendCard({ title, tone, usd, hours, gpus, verb }, history, notes) {
  const label = `${title} over time`;
  if (history.error) return ui.card(label, {}, ui.empty(history.error));
  const { total, period } = history;
  const priced = total[usd] != null;
  const sum = priced ? f.cents(total[usd]) : `${f.number(total[hours], 1)} GPU-hours`;
  const measure = priced ? { name: `Dollars ${verb} an hour`, values: history[`${usd}_per_hour`] } : { name: gpus === WASTE.gpus ? "Wasted GPUs" : "Held GPUs", values: history[gpus] };
  return ui.card(
    label,
    { aside: period.covered_ms > 0 && `${sum} in ${coveredTime(period)}` },
    chart(history, {
      label,
      series: [{ ...measure, tone, area: true }],
      format: priced ? f.hourly : (count) => f.number(count, 1),
      axis: (tick) => (priced ? `$${tick.toLocaleString("en-US")}/h` : String(tick)),
    }),
    notes,
  );
}
