// Buttons that do something, and text that is meant to be pasted.
import { h } from "./dom.js";

const UNANSWERED = "The service did not answer. It is safe to try again.";

// A failed `fetch` throws a TypeError, whose message differs from browser to browser.
export const messageOf = (error) => (error instanceof TypeError ? UNANSWERED : error.message);

// A button that is disabled while `run` works, and shows its error. `subject` is all that `run`
// depends on: an update of the page leaves the button and its state alone while that stays the same.
export function action(label, subject, run, { kind = null, busy = label } = {}) {
  const error = h("p", { class: "error", role: "alert", hidden: "" });
  const button = h("button", { class: kind, type: "button" }, label);
  button.addEventListener("click", async () => {
    [button.disabled, button.textContent, error.hidden] = [true, busy, true];
    try {
      await run();
    } catch (refusal) {
      [error.textContent, error.hidden] = [messageOf(refusal), false];
    } finally {
      [button.disabled, button.textContent] = [false, label];
    }
  });
  return h("div", { class: "action", "data-keep": JSON.stringify([label, subject]) }, button, error);
}

export function save(name, blob) {
  const href = URL.createObjectURL(blob);
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export const snippet = (title, lines) =>
  h("div", { class: "snippet" }, h("h3", {}, title), h("pre", {}, lines.filter(Boolean).join("\n")));

export const serviceUrl = () => new URL(".", location).href.replace(/\/$/, "");

export const tokenNote = () => sessionStorage.getItem("token")
  && h("p", { class: "note" }, "Lines that use this server need a token in LOOPWRIGHT_TOKEN.");

// Users' names must stay single arguments, whatever they hold.
const shellWord = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
export const shell = (...words) => words.flat(Infinity).filter(Boolean).map((word) => shellWord(`${word}`)).join(" ");
export const asPath = (name) => (name.startsWith("-") ? `./${name}` : name);

export function python(value) {
  if (typeof value === "boolean") return value ? "True" : "False";
  if (Array.isArray(value)) return `[${value.map(python).join(", ")}]`;
  if (typeof value !== "object") return JSON.stringify(value);
  return `{${Object.entries(value).map(([key, item]) => `${python(key)}: ${python(item)}`).join(", ")}}`;
}

export const keywords = (options) =>
  Object.entries(options).map(([name, value]) => `${name}=${python(value)}`).join(", ");
