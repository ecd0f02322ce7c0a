// Who is looking, what they may do, and signing in and out.

import { Refused, Unauthorized, get, optional, token } from "./api.js";
import { button } from "./button.js";
import { code } from "./components.js";
import { dialog, field } from "./dialog.js";
import { h } from "./dom.js";

const NAME_KEY = "gpuwarden-name";

/** What the controls of every page depend on. It is loaded before each page is drawn. */
export const session = { server: null, mayWrite: false, proxyUser: null, silences: [], reclaims: null };

export async function loadSession() {
  const [server, caller, silences] = await Promise.all([get("server"), get("whoami"), optional(get("silences"))]);
  const reclaims = caller.may_write ? await optional(get("reclaims")) : null;
  Object.assign(session, {
    server,
    mayWrite: caller.may_write,
    proxyUser: caller.user,
    silences: silences.active ?? [],
    reclaims: reclaims?.error ? null : reclaims,
  });
}

export const refreshPage = () => dispatchEvent(new Event("refresh"));

/** The name that changes are recorded under. A trusted proxy's wins. */
export const userName = {
  get: () => session.proxyUser ?? localStorage.getItem(NAME_KEY),
  set: (name) => localStorage.setItem(NAME_KEY, name),
};

export function accountControls() {
  const role = !session.mayWrite && h("span.second", null, "Read-only");
  if (token.get()) return [role, button("Sign out", signOut, "quiet")];
  return role && [role, button("Sign in", askToSignIn, "quiet")];
}

const tokenFields = () => [
  h("p", null, "Enter the value of the setting ", code("http.token"), ", or of the file ", code("token"), " in the server's ", code("state_dir"), "."),
  field("Token", { type: "password", name: "given", required: true, autocomplete: "off" }),
  h("label", null, h("input", { type: "checkbox", name: "keep", checked: true }), "Stay signed in on this browser"),
];

/** Return the page for a server that shows nothing without a token. */
export function signInPage() {
  const onsubmit = (event) => {
    event.preventDefault();
    const { given, keep } = Object.fromEntries(new FormData(event.target));
    token.set(given.trim(), keep);
    refreshPage();
  };
  return h(
    "form.card.sign-in",
    { onsubmit },
    h("h1", null, "This server needs its token"),
    tokenFields(),
    token.get() && h("p.refused", { role: "alert" }, "The server refused that token."),
    h("button.primary", null, "Sign in"),
  );
}

function askToSignIn() {
  const submit = async ({ given, keep }) => {
    const caller = await get("whoami", {}, given.trim()).catch((error) => {
      if (!(error instanceof Unauthorized)) throw error;
    });
    if (!caller?.may_write) throw new Refused("That token is wrong, or can only read.");
    token.set(given.trim(), keep);
    refreshPage();
  };
  dialog({ title: "Sign in to make changes", body: tokenFields(), confirm: "Sign in", submit });
}

function signOut() {
  token.forget();
  localStorage.removeItem(NAME_KEY);
  refreshPage();
}
