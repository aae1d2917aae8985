// What there is to take away from a model's page: the executable, and the lines that use it.
import { action, asPath, keywords, python, save, serviceUrl, shell, snippet, tokenNote } from "./actions.js";
import { send } from "./api.js";
import { card, h } from "./dom.js";
import * as format from "./format.js";
import { describePlan } from "./plans.js";

const stemOf = (model) =>
  model.name.replace(/\.(onnx|zip)$/i, "").replaceAll(/[^\p{L}\p{N}_.-]+/gu, "_").replace(/^[.-]+/, "") || "model";

const sourceOf = (model) => model.file ?? (/\.onnx$/i.test(model.name) ? model.name : `${model.name}.onnx`);

// Records count only for the target, threads and options that they were measured with.
// A `tolerance` of null is the model as its file has it.
export function optionsOf(profile, tolerance) {
  const { target, threads, dims = [{}], winograd = true, carry } = profile ?? {};
  return {
    ...(profile && { target, threads }),
    ...(Object.keys(dims[0]).length && { dims }),
    ...(!winograd && { winograd }),
    ...(tolerance !== null && { tolerance }),
    ...(carry && { carry }),
  };
}

function flagsOf({ target, threads, dims = [], winograd = true, tolerance, carry }) {
  const sizes = Object.keys(dims[0] ?? {}).map((name) => `${name}=${[...new Set(dims.map((each) => each[name]))]}`);
  return [
    target && ["--target", target, "--threads", threads],
    sizes.map((size) => ["--dim", size]),
    !winograd && "--no-winograd",
    tolerance !== undefined && ["--tolerance", `${tolerance}`],
    carry === true ? "--carry" : Object.entries(carry ?? {}).map((pair) => `--carry=${pair.join("=")}`),
  ];
}

function accuracyChoice(plans, tolerance, choose) {
  const values = [...new Set([null, tolerance, ...plans.map((plan) => plan.tolerance)])];
  const label = (value) => (value === null ? "Exact" : `Within a tolerance of ${format.error(value)}`);
  const onchange = ({ target }) => choose(values[target.selectedIndex]);
  return values.length > 1 && h("label", { class: "choice", "data-keep": JSON.stringify([values, tolerance]) }, "Accuracy",
    h("select", { onchange }, values.map((value) => h("option", { selected: value === tolerance && "" }, label(value)))));
}

// `chosen` is the plan that these options lead to. `choose` is called with another tolerance.
export function executableCard(model, options, plans, chosen, choose) {
  const [file, source] = [`${stemOf(model)}.lwx`, sourceOf(model)];
  const body = JSON.stringify(options);
  const download = async () => save(file, await (await send(`models/${model.id}/compile`, { method: "POST", body })).blob());
  const machine = options.target ? `${options.target} with ${format.count(options.threads, "thread")}` : "this server's CPU";
  return card("Executable",
    accuracyChoice(plans, options.tolerance ?? null, choose),
    h("p", { class: "holds" }, `The download holds ${chosen ? describePlan(chosen) : "the exact model"}. `,
      `It is compiled for ${machine} from the best records${options.carry ? ", and carries state from call to call" : ""}.`),
    action(`Download ${file}`, body, download, { kind: "primary", busy: "Compiling…" }),
    snippet("Run it", [shell("loopwright", "run", file, "inputs.npz", "-o", "outputs.npz")]),
    snippet("Run it in Python", [
      "import numpy as np",
      "import loopwright as lw",
      `model = lw.load(${python(file)})`,
      options.carry && "stream = model.stream()",
      `outputs = ${options.carry ? "stream" : "model"}.run(dict(np.load("inputs.npz")))`,
    ]),
    snippet("Compile it yourself, from this server's records", [
      shell("loopwright", "compile", asPath(source), "--records", serviceUrl(), flagsOf(options), "-o", file),
    ]),
    snippet("Compile it in Python", [
      "import loopwright as lw",
      `model = lw.compile(${python(source)}, ${keywords({ records: serviceUrl(), ...options })})`,
    ]),
    tokenNote());
}
