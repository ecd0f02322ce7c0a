import { controls } from "../actions.js";
import { get } from "../api.js";
import * as ui from "../components.js";
import { choice, field } from "../dialog.js";
import { endSilence, startSilence } from "../silencing.js";

const SCOPES = [["node", "A node"], ["workload", "A workload, as NAMESPACE/NAME"], ["namespace", "A namespace"], ["team", "A team"]];

export async function silences() {
  const { active, ended } = await get("silences");
  const cells = (each) => [
    ui.twoLines(each.scope === "team" ? ui.teamAnchor(each.name) : each.name, `${each.scope} in ${each.cluster || "every cluster"}`),
    each.reason,
    each.by,
    ui.when(each.created_at_ms),
    ui.when(each.until_ms),
  ];
  const names = ["Silenced", "Reason", "By", "From", "Until"];
  const activeRows = active.map((each) => ({ key: each.id, cells: cells(each), controls: endSilence(each) }));
  const endedRows = ended.map((each) => ({ key: each.id, cells: [...cells(each), each.ended_by || null] }));
  const targetFields = () => [choice("What", "scope", SCOPES), field("Name", { name: "name", required: true, maxlength: 500 })];
  return [
    ui.heading("Silences", ["Alerts that are held back for a time"], controls(startSilence("New silence", "Silence alerts", {}, targetFields))),
    ui.card("Active", {}, active.length ? ui.table(names, activeRows, { name: "active" }) : ui.empty("Nothing is silenced.")),
    ended.length > 0 && ui.card("Ended in the last 30 days", {}, ui.table([...names, "Ended by"], endedRows, { name: "ended" })),
  ];
}
