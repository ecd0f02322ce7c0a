// Chooses the page, keeps it fresh, and says when it is not.

import { Unreachable, Refused, Unauthorized } from "./api.js";
import { h, update } from "./dom.js";
import { moment } from "./format.js";
import { currentRoute, pageLink } from "./links.js";
import { cost } from "./pages/cost.js";
import { findings } from "./pages/findings.js";
import { fragmentation } from "./pages/fragmentation.js";
import { incident } from "./pages/incident.js";
import { incidents } from "./pages/incidents.js";
import { insights } from "./pages/insights.js";
import { node } from "./pages/node.js";
import { overview } from "./pages/overview.js";
import { quarantine } from "./pages/quarantine.js";
import { reclaims } from "./pages/reclaims.js";
import { search } from "./pages/search.js";
import { silences } from "./pages/silences.js";
import { team } from "./pages/team.js";
import { workload } from "./pages/workload.js";
import { empty, heading } from "./components.js";
import { enterAddress } from "./scrolling.js";
import { accountControls, loadSession, session, signInPage } from "./session.js";

const REFRESH_MS = 5000;
const TYPING_MS = 200;
const PAGES = new Map(
  Object.entries({ "": overview, incidents, incident, findings, cost, insights, fragmentation, reclaims, quarantine, silences, node, workload, team, search }),
);
const TABS = [
  ["", "Overview"],
  ["incidents", "Incidents"],
  ["findings", "Findings"],
  ["cost", "Cost"],
  ["insights", "Insights"],
  ["fragmentation", "Fragmentation"],
  ["reclaims", "Reclaims"],
  ["quarantine", "Quarantine"],
  ["silences", "Silences"],
];

const main = document.getElementById("page");
const searchBox = document.querySelector("#search input");
let turn = 0;
let timer;
let scrollBackTo;
let chosen = {};
let shown = { subject: null, atMs: null };

async function refresh() {
  clearTimeout(timer);
  const mine = ++turn;
  const { page, parameters } = currentRoute();
  // A change of span or filter stays in place. Anything else is a new page, read from the top.
  const subject = JSON.stringify([page, parameters.node, parameters.name, parameters.namespace, parameters.id, parameters.team]);
  try {
    await loadSession();
    update(document.getElementById("account"), accountControls());
    const content = await (PAGES.get(page) ?? noSuchPage)(parameters, session.server);
    if (mine !== turn) return;
    show(subject, content);
    showWhatWasChosen(parameters);
    showBanners(false);
    showLoading(false);
  } catch (error) {
    if (mine !== turn) return;
    showBanners(error instanceof Unreachable);
    showLoading(false);
    if (error instanceof Unauthorized) return askForToken();
    if (error instanceof Refused) show(subject, [heading("Nothing to show"), empty(error.message)]);
    else if (!(error instanceof Unreachable)) reportError(error);
    else if (subject !== shown.subject) show(null, heading("Waiting for the server"));
  }
  timer = setTimeout(() => document.hidden || refresh(), REFRESH_MS);
}

function show(subject, content) {
  const isNew = subject !== shown.subject;
  if (isNew) main.replaceChildren();
  update(main, content);
  if (isNew) {
    scrollTo(0, 0);
    if (document.activeElement === document.body && shown.atMs) main.focus({ preventScroll: true });
  }
  shown = { subject, atMs: subject ? Date.now() : shown.atMs };
  document.title = `${main.querySelector("h1").textContent} · gpuwarden`;
  const footer = subject && `Updated ${new Date().toLocaleTimeString([], { hourCycle: "h23" })}. Times are in your time zone.`;
  update(document.getElementById("updated"), footer);
}

/** On a phone, what a click on a device or a job changes is far from the click. */
function showWhatWasChosen({ device, job }) {
  if (scrollBackTo != null) scrollTo(0, scrollBackTo);
  else if (job && job !== chosen.job) scrollTo(0, 0);
  else if (device && device !== chosen.device) main.querySelector(".device-charts section")?.scrollIntoView({ block: "nearest" });
  scrollBackTo = null;
  chosen = { device, job };
}

function showLoading(loading) {
  main.ariaBusy = loading ? "true" : null;
  document.getElementById("loading").hidden = !loading;
}

function showBanners(unreachable) {
  const banner = (kind, title, text) => h(`p.banner.${kind}`, { key: kind }, h("b", null, title), " ", text);
  const { server } = session;
  const since = shown.subject ? `This page is from ${moment(shown.atMs)}. ` : "";
  update(
    document.getElementById("banners"),
    unreachable && banner("unreachable", "The server does not answer.", `${since}Trying again.`),
    !unreachable && server?.caught_up === false && banner("behind", "The server is catching up.", whyBehind(server)),
    server?.simulated && banner("simulated", "Simulated fleet.", "Every GPU, workload and price here is made up."),
  );
}

function whyBehind({ old_readings_ms: oldMs }) {
  if (oldMs == null) return "This page may be out of date, and no alerts are sent until it has caught up.";
  return `Most readings are from ${moment(oldMs)}. If this lasts, check the workers and the agents.`;
}

function showTabs() {
  const { page, parameters } = currentRoute();
  const tab = ([name, label]) => h("a", { href: pageLink(name), "aria-current": name === page && "page" }, label);
  update(document.getElementById("nav"), TABS.map(tab));
  if (document.activeElement !== searchBox) searchBox.value = (page === "search" && parameters.q) || "";
}

function noSuchPage() {
  return [heading("No such page"), empty(h("a", { href: "#/" }, "Go to the overview"))];
}

function askForToken() {
  update(document.getElementById("account"));
  main.replaceChildren();
  show(null, signInPage());
  main.querySelector("input").focus();
}

function goToSearch() {
  const link = pageLink("search", { q: searchBox.value.trim() });
  if (currentRoute().page === "search") location.replace(link);
  else if (searchBox.value.trim()) location.hash = link;
}

let typing;
searchBox.addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(goToSearch, TYPING_MS);
});
searchBox.form.addEventListener("submit", (event) => {
  event.preventDefault();
  clearTimeout(typing);
  goToSearch();
});
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.closest?.("input, dialog")) return;
  event.preventDefault();
  searchBox.select();
  searchBox.focus();
});
addEventListener("hashchange", () => {
  scrollBackTo = enterAddress();
  showLoading(true);
  showTabs();
  refresh();
});
addEventListener("refresh", refresh);
document.addEventListener("visibilitychange", () => {
  if (!document.hidden && !main.querySelector(".sign-in")) refresh();
});
showTabs();
refresh();
