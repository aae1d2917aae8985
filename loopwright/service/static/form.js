// The form that submits a job.
import { messageOf } from "./actions.js";
import { post, startJob } from "./api.js";
import { h, template } from "./dom.js";

const SUGGESTED = { batch: 1, channels: 64, filters: 64, height: 56, width: 56, heads: 12 };
const numberOrText = (text) => (/^\d+$/.test(text) ? Number(text) : text);

function parameterFields(parameters) {
  if (!parameters) {
    return [h("label", { class: "wide" }, "An .onnx file, or a .zip with its external data",
      h("input", { name: "file", type: "file", accept: ".onnx,.zip", required: "" }))];
  }
  return parameters.map(([name, fallback]) =>
    h("label", {}, name,
      h("input", { "data-parameter": name, required: "", value: fallback ?? SUGGESTED[name] ?? 512 })));
}

function parseDims(text) {
  const pairs = text.replaceAll(/,\s*(?=[^\d\s])/g, " ").replaceAll(/\s*([=,])\s*/g, "$1").split(/\s+/).map((item) => {
    const match = item.match(/^(.+)=(\d+(?:,\d+)*)$/);
    if (!match) throw new Error(`Write sizes as length=16,128, not “${item}”.`);
    return [match[1], match[2].split(",").map(Number)];
  });
  return Object.fromEntries(pairs);
}

function parseCarry(text) {
  if (!text) return true;
  return Object.fromEntries(text.replaceAll(/\s*=\s*/g, "=").split(/[\s,]+/).map((item) => {
    const match = item.match(/^([^=]+)=([^=]+)$/);
    if (!match) throw new Error(`Write carried state as input=output, not “${item}”.`);
    return match.slice(1);
  }));
}

async function upload(path, file) {
  try {
    return await post(path, file);
  } catch (refusal) {
    if (refusal.status && !refusal.message.includes(file.name)) refusal.message = `${file.name}: ${refusal.message}`;
    throw refusal;
  }
}

async function requestOf(form, model) {
  const fields = form.elements;
  const request = {};
  for (const name of ["seconds", "trials", "threads", "priority"]) {
    if (fields[name].value) request[name] = Number(fields[name].value);
  }
  if (fields.target.value.trim()) request.target = fields.target.value.trim();
  if (fields.dims.value.trim()) request.dims = parseDims(fields.dims.value.trim());
  if (fields.subject.value === "model") {
    if (fields.tolerance.value) request.tolerance = Number(fields.tolerance.value);
    if (fields.carry.checked) request.carry = parseCarry(fields.pairs.value.trim());
    const carried = new URLSearchParams(Object.keys(request.carry ?? {}).map((name) => ["carried", name]));
    const file = fields.file?.files[0];
    request.model = model ?? (await upload(`models?name=${encodeURIComponent(file.name)}`, file)).id;
    for (const sample of fields.samples.files) await upload(`models/${request.model}/samples?${carried}`, sample);
  } else {
    request.workload = { op: fields.subject.value };
    for (const input of form.querySelectorAll("[data-parameter]")) {
      request.workload[input.dataset.parameter] = numberOrText(input.value.trim());
    }
  }
  return request;
}

// With the id of a `model`, the form tunes that one.
export function jobForm(model) {
  const form = template("job-form");
  const { subject, carry, pairs } = form.elements;
  const operators = JSON.parse(form.dataset.operators);
  const [error, button] = [form.querySelector(".error"), form.querySelector("button")];
  const showParameters = () => {
    form.querySelector(".parameters").replaceChildren(...(model ? [] : parameterFields(operators[subject.value])));
    form.querySelector(".for-models").hidden = subject.value !== "model";
  };
  if (model) [subject.value, subject.parentElement.hidden] = ["model", true];
  subject.addEventListener("change", showParameters);
  showParameters();
  carry.addEventListener("change", () => { pairs.parentElement.hidden = !carry.checked; });
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    [error.hidden, button.disabled] = [true, true];
    try {
      await startJob("jobs", await requestOf(form, model));
    } catch (refusal) {
      [error.textContent, error.hidden] = [messageOf(refusal), false];
    } finally {
      button.disabled = false;
    }
  });
  return form;
}
