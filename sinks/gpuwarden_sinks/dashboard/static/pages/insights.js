import { Refused, getSlow } from "../api.js";
import { h } from "../dom.js";
import * as f from "../format.js";
import { changeAnchor } from "../links.js";
import { askedPeriod, periodFacts, periodSwitcher } from "../period.js";
import * as ui from "../components.js";

const FIRST_FEW = 5;
const API_LIMIT_MAX = 10_000;
const SIGNALS = {
  hardware: "Hardware",
  job_failures: "Job failures",
  out_of_memory: "Out of memory",
  right_sizing: "Right-sizing",
  utilization_gap: "GPU util that overstates the work",
  workload_pattern: "Workload patterns",
  productive: "Productive",
};

/** Shows the first few insights of each signal, or all those of one `signal`. */
export async function insights({ signal: chosen }, { at_ms: nowMs }) {
  if (chosen && !Object.hasOwn(SIGNALS, chosen)) throw new Refused(`Give signal in the address as one of ${Object.keys(SIGNALS).join(", ")}.`);
  const period = askedPeriod(6);
  const answer = await getSlow("insights", { ...period, limit: chosen ? API_LIMIT_MAX : FIRST_FEW });
  const of = (signal) => answer.insights.filter((insight) => insight.signal === signal);
  const firstFew = ([signal, title]) => {
    const [found, omitted] = [of(signal), answer.omitted[signal]];
    const aside = omitted > 0 && changeAnchor({ signal }, `All ${f.number(found.length + omitted)}`);
    return found.length > 0 && ui.card(title, { aside }, insightList({ insights: found }));
  };
  const all = () => {
    const { items, omitted } = ui.shownPart(of(chosen));
    const aside = changeAnchor({ signal: "", offset: "" }, "All signals");
    const rest = [ui.pager(items.length, omitted), ui.more(answer.omitted[chosen], "insight")];
    return ui.card(SIGNALS[chosen], { aside }, insightList({ insights: items }), rest);
  };
  const sections = () => (answer.insights.length ? Object.entries(SIGNALS).map(firstFew) : insightList(answer));
  return [
    ui.heading("Insights", periodFacts(answer.period), periodSwitcher(period, nowMs)),
    ui.unlessRefused(answer, chosen ? all : sections),
  ];
}

export function insightList({ insights: found }) {
  if (!found.length) return ui.empty("Nothing stands out in this period.");
  const item = ({ severity, summary, advice, cluster, node, workload }) => {
    const second = ui.dotted(ui.sentences(advice), workload && ui.workloadAnchor(cluster, workload), node && ui.nodeAnchor(cluster, node));
    return h("li", null, ui.severityBadge(severity), h("div", null, h("p", null, summary), h("p.second", null, second)));
  };
  return h("ul.items", null, found.map(item));
}
