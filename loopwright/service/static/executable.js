// What there is to take away from a model's page: the executable, and the lines that use it.
import { action, asPath, keywords, python, save, serviceUrl, shell, snippet, tokenNote } from "./actions.js";
import { send } from "./api.js";
import { card, h } from "./dom.js";
import * as format from "./format.js";

const stemOf = (model) =>
  model.name.replace(/\.(onnx|zip)$/i, "").replaceAll(/[^\p{L}\p{N}_.-]+/gu, "_").replace(/^[.-]+/, "") || "model";

const sourceOf = (model) => model.file ?? (/\.onnx$/i.test(model.name) ? model.name : `${model.name}.onnx`);

// Records count only for the target, threads and options that they were measured with.
function optionsOf(profile) {
  if (!profile) return {};
  const { target, threads, dims, winograd } = profile;
  return { target, threads, ...(Object.keys(dims[0]).length && { dims }), ...(!winograd && { winograd }) };
}

function flagsOf({ target, threads, dims = [], winograd = true }) {
  const sizes = Object.keys(dims[0] ?? {}).map((name) => `${name}=${[...new Set(dims.map((each) => each[name]))]}`);
  return [
    target && ["--target", target, "--threads", threads],
    sizes.map((size) => ["--dim", size]),
    !winograd && "--no-winograd",
  ];
}

export function executableCard(model, profile) {
  const [file, source, options] = [`${stemOf(model)}.lwx`, sourceOf(model), optionsOf(profile)];
  const body = JSON.stringify(options);
  const download = async () => save(file, await (await send(`models/${model.id}/compile`, { method: "POST", body })).blob());
  const machine = profile ? `${profile.target} with ${format.count(profile.threads, "thread")}` : "this server's CPU";
  return card("Executable",
    h("p", { class: "muted holds" }, `It is compiled for ${machine} from the best records, and takes inputs of any size that the model does.`),
    action(`Download ${file}`, body, download, { kind: "primary", busy: "Compiling…" }),
    snippet("Run it", [shell("loopwright", "run", file, "inputs.npz", "-o", "outputs.npz")]),
    snippet("Run it in Python", [
      "import numpy as np",
      "import loopwright as lw",
      `model = lw.load(${python(file)})`,
      'outputs = model.run(dict(np.load("inputs.npz")))',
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
