import * as ui from "../components.js";
import { incidentTable } from "../incidents.js";

const STATES = [["", "All"], ["open", "Open"], ["resolved", "Resolved"]];

export async function incidents({ state = "" }) {
  const table = await incidentTable({ state }, { parameter: "offset" });
  const none = state ? `No incident is ${state}.` : "No GPU or node has failed.";
  const why = ui.note("Lost counts each GPU only while it was out of work, so it can be less than the peak rate for the whole time.");
  return [
    ui.heading("Incidents", ["Hardware faults, and the work that they stopped"], ui.switcher("State", "state", state, STATES)),
    ui.card("Latest first", {}, table ? [table, why] : ui.empty(none)),
  ];
}
