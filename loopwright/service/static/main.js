// Picks the page that the address names, and keeps it up to date.
import { Refusal } from "./api.js";
import { card, empty, template } from "./dom.js";
import { jobList, jobPage, workerList } from "./jobs.js";
import { modelList, modelPage } from "./models.js";
import { workloadList, workloadPage } from "./workloads.js";

const PAGES = new Map([
  ["jobs", [jobList, jobPage]],
  ["models", [modelList, modelPage]],
  ["workloads", [workloadList, workloadPage]],
  ["workers", [workerList, workerList]],
]);
const [root, notice] = [document.querySelector("main"), document.getElementById("notice")];
const account = document.getElementById("account");
let leave = new AbortController();

function askForToken(wasRefused) {
  leave.abort();
  const form = template("token-form");
  form.querySelector(".error").hidden = !(wasRefused && sessionStorage.getItem("token"));
  form.querySelector(".keep").hidden = wasRefused;
  form.querySelector(".keep").addEventListener("click", route);
  if (wasRefused) sessionStorage.removeItem("token");
  account.hidden = wasRefused;
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    sessionStorage.setItem("token", form.elements.token.value);
    route();
  });
  root.replaceChildren(form);
  form.elements.token.focus();
}

function signOut() {
  sessionStorage.clear();
  route();
}

async function poll(signal, seconds, update) {
  while (!signal.aborted) {
    try {
      if (!document.hidden) await update();
      notice.hidden = true;
    } catch (error) {
      if (signal.aborted) return;
      if (error.status === 401) return askForToken(true);
      if (error.status < 500) return root.replaceChildren(card(null, empty(error.message)));
      const cause = error instanceof Refusal ? error.message : "the service cannot be reached";
      [notice.textContent, notice.hidden] = [`Not up to date: ${cause}. Trying again…`, false];
      console.warn(error);
    }
    await new Promise((resolve) => setTimeout(resolve, seconds * 1000));
  }
}

function route() {
  leave.abort();
  leave = new AbortController();
  const { signal } = leave;
  const [path, search] = location.hash.slice(2).split("?");
  const [named, id] = path.split("/");
  const section = PAGES.has(named) ? named : "jobs";
  const query = new URLSearchParams(search);
  for (const tab of document.querySelectorAll("nav a")) {
    tab.ariaCurrent = tab.hash === `#/${section}` ? "page" : null;
  }
  account.hidden = !sessionStorage.getItem("token");
  root.replaceChildren();
  let refresh;
  PAGES.get(section)[id ? 1 : 0]({
    root,
    signal,
    query,
    id: encodeURIComponent(id),
    cursor: query.has("cursor") ? `&cursor=${encodeURIComponent(query.get("cursor"))}` : "",
    poll: (seconds, update) => poll(signal, seconds, (refresh = update)),
    refresh: () => refresh(),
    reachable: () => { notice.hidden = true; },
  });
}

document.getElementById("change-token").addEventListener("click", () => askForToken(false));
document.getElementById("sign-out").addEventListener("click", signOut);
addEventListener("hashchange", route);
route();
