// Starting and ending silences. A target is `{ scope, name, cluster }`, as the API takes it.

import { action, spanField } from "./actions.js";
import { post } from "./api.js";
import { field } from "./dialog.js";
import { h } from "./dom.js";
import * as f from "./format.js";
import { pageLink } from "./links.js";
import { session } from "./session.js";

const MUTED = {
  node: "This mutes every alert about the node, including its hardware faults.",
  workload: "This mutes its waste and its waiting requests. A faulty GPU under it still pages.",
  any: "A node's silence mutes all its alerts. Under any other silence, a faulty GPU still pages.",
};

export const nodeTarget = (cluster, node) => ({
  scope: "node",
  name: node,
  cluster,
  covers: { node: [node, `${cluster}/${node}`, node.split(".")[0]] },
});

export const workloadTarget = (cluster, workload, team) => ({
  scope: "workload",
  name: f.workloadKey(workload),
  cluster,
  covers: {
    workload: [f.workloadKey(workload), f.workloadName(workload), workload.kind === "SlurmJob" && workload.name],
    namespace: [workload.namespace],
    team: [team],
  },
});

/** Return the silence that covers a target for longest. `covers` has its names in each scope. */
const silenceOf = ({ cluster, covers }) =>
  session.silences.findLast((each) => ["", cluster].includes(each.cluster) && covers[each.scope]?.includes(each.name));

export function silenceNote(target) {
  const found = silenceOf(target);
  return found && h("a", { href: pageLink("silences") }, `silenced by ${found.by} until ${f.moment(found.until_ms)}`);
}

export function silenceControl(target) {
  const found = silenceOf(target);
  if (found) return endSilence(found);
  const { scope, name, cluster } = target;
  return startSilence("Silence", `Silence ${scope} ${name}?`, { scope, name, cluster });
}

/** `targetFields` asks for whatever `target` leaves open. */
export function startSilence(label, title, target, targetFields = () => []) {
  const send = async ({ hours, ...values }) => {
    const { message } = await post("silences", { ...target, ...values, hours: Number(hours) });
    // The page has a button for that.
    return message.replace(/ To end it sooner, run `[^`]*`\./, "");
  };
  return action(label, {
    title,
    effect: `${MUTED[target.scope] ?? MUTED.any} Findings are still shown, and reclaiming and quarantine go on.`,
    fields: () => [targetFields(), spanField(4), field("Reason", { name: "reason", required: true, maxlength: 500 })],
    send,
  });
}

export const endSilence = ({ id, scope, name }) =>
  action("End silence", {
    title: `End the silence of ${scope} ${name}?`,
    effect: "Whatever is still wrong there will alert again, and may page someone.",
    send: async ({ by }) => (await post("silences/end", { id, by })).message,
  });
