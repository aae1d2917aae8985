import { action, keywords, python, save, serviceUrl, shell, snippet, tokenNote } from "./actions.js";
import { get, unless } from "./api.js";
import { chart } from "./charts.js";
import { FLAGS, drawDag, typeOf } from "./dag.js";
import { badge, card, empty, h, link, meter, muted, show, table, template, tiles, titled } from "./dom.js";
import * as format from "./format.js";

const nameOf = (workload) => workload.name ?? workload.outputs.join(", ");
const largest = (bests) => bests.toSorted((a, b) => b.flops - a.flops || a.latency_seconds - b.latency_seconds)[0];

const peakShare = (best) =>
  best?.peak_share == null ? muted(format.NONE) : meter(best.peak_share, format.percent(best.peak_share));

const slotOf = (best, names) =>
  [best.target, format.count(best.threads, "thread"), format.sizes(best.dims, names)].filter(Boolean).join(" · ");

// The names of the model that the reader came from, or else of any that has names for it.
const namesOf = ({ models }, model) =>
  (models.find(({ id }) => id === model) ?? models.find((use) => Object.keys(use.dim_names).length))?.dim_names ?? {};

function workloadRow(workload) {
  const [best, names] = [largest(workload.bests), namesOf(workload)];
  const users = workload.models.map((use) => [use.name, use.layers[0]].filter(Boolean).join(" "));
  const facts = [format.some(users, 2), format.renamed(workload.inputs.join(", "), names)];
  return [
    titled(link(`workloads/${workload.workload_key}`, nameOf(workload)), facts.filter(Boolean).join(" · ")),
    h("small", {}, best ? slotOf(best, names) : "not tuned"),
    format.latency(best?.latency_seconds),
    format.rate(best?.flops, best?.latency_seconds),
    peakShare(best),
  ];
}

export function workloadList(page) {
  const [form, list] = [template("search-form"), h("div")];
  const { search, sort } = form.elements;
  search.value = page.query.get("search") ?? "";
  sort.value = page.query.get("sort");
  sort.value ||= "-added";
  let { cursor } = page;
  const query = () => `${new URLSearchParams({ search: search.value, sort: sort.value })}`;
  const update = async () => {
    const asked = query();
    const workloads = await unless(422, get(`workloads?limit=50&${asked}${cursor}`, page.signal));
    if (asked !== query()) return; // the answer to a later search may have come already
    const nothing = !workloads ? "Search for at most eight words." : search.value ? "No workload matches."
      : "No workloads yet. They appear when a model is uploaded or a job is submitted.";
    show(list, card(null,
      workloads?.items.length
        ? table(["Workload", "Tuned for", ">Best", ">Rate", "Share of peak"], workloads.items.map(workloadRow))
        : empty(nothing),
      workloads?.next && h("p", { class: "more" }, link(`workloads?${asked}&cursor=${workloads.next}`, "More →"))));
  };
  let typing;
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", () => {
    cursor = "";
    window.history.replaceState(null, "", `#/workloads?${query()}`);
    clearTimeout(typing);
    typing = setTimeout(() => update().catch(() => {}), 150); // the next poll reports a failure
  });
  page.root.append(h("h1", {}, "Workloads"), form, list);
  page.poll(5, update);
}

function accessTable(tensors) {
  const reads = (tensor) => Object.entries(tensor.read_from)
    .flatMap(([name, tuples]) => tuples.map((indices) => h("div", {}, `${name}[${indices.join(", ")}]`)));
  return table(["Tensor", "Reads", "Flags"], tensors.map((tensor) => [
    titled(h("span", { class: "mono" }, tensor.name), typeOf(tensor)),
    tensor.kind === "computed" ? h("div", { class: "mono" }, reads(tensor)) : muted(tensor.kind),
    Object.entries(FLAGS).filter(([flag]) => tensor[flag]).map(([, word]) => badge(word)),
  ]));
}

const highlight = (nest) => nest
  .split(/(#.*|\b(?:for|in|if|else|range)\b|\b(?:parallel|vector|unrolled)\b)/)
  .map((part, i) => {
    if (i % 2 === 0) return part;
    const kind = part.startsWith("#") ? "muted" : /^(par|vec|unr)/.test(part) ? "mark" : "keyword";
    return h("span", { class: kind }, part);
  });

function history(records) {
  const axes = { right: 0, bottom: 0, label: "The best latency so far", formatY: format.latency };
  axes.formatX = (place) => (Number.isInteger(place) ? `${place}` : "");
  const points = records.map((record, place) => [place, record.latency_seconds]);
  return chart([...points, [points.length, points.at(-1)[1]]], axes);
}

function explain(page, record) {
  const query = new URLSearchParams({ target: record.target, threads: record.threads, explain: true });
  if (Object.keys(record.dims).length) query.set("dims", JSON.stringify(record.dims));
  return get(`workloads/${page.id}/best?${query}`, page.signal);
}

function scheduleCard(workload, best) {
  const key = workload.workload_key;
  const [dagFile, scheduleFile] = ["dag", "schedule"].map((kind) => `${key.slice(0, 8)}.${kind}.json`);
  const download = (label, file, value, kind) =>
    action(label, best.id, () => save(file, new Blob([JSON.stringify(value)])), { kind });
  const { target, threads, dims } = best;
  const options = { records: serviceUrl(), target, threads, ...(workload.dims.length && { dims }) };
  const sizes = Object.entries(dims).map((pair) => ["--dim", pair.join("=")]);
  const opening = ["from pathlib import Path", "import loopwright as lw", `dag = lw.ComputeDAG.from_json(Path(${python(dagFile)}).read_text())`];
  return card("Use this schedule",
    h("div", { class: "actions" },
      download("Download the schedule", scheduleFile, best.schedule, "primary"),
      download("Download the DAG", dagFile, workload.dag)),
    snippet("Time it, and read its code", [
      shell("loopwright", "explain", key, "--records", serviceUrl(), "--target", target, "--threads", threads, sizes, "--show", "all"),
    ]),
    snippet("Build it in Python, from the two files", [
      ...opening,
      `schedule = lw.Schedule.from_json(dag, Path(${python(scheduleFile)}).read_text())`,
      `kernel = lw.build(dag, schedule, ${keywords({ target, threads })})`,
    ]),
    snippet("Build it in Python, from this server's records", [...opening, `kernel = lw.build(dag, ${keywords(options)})`]),
    tokenNote());
}

function recordTable(page, bests, chosen, names) {
  const model = page.query.has("model") ? `&model=${encodeURIComponent(page.query.get("model"))}` : "";
  return table(["Tuned for", "Measured", ">Best", ">Rate", "Share of peak"], bests.map((best) => [
    best === chosen ? h("strong", {}, slotOf(best, names)) : link(`workloads/${page.id}?record=${best.id}${model}`, slotOf(best, names)),
    muted(`${best.machine} · ${format.moment(best.created)}`),
    format.latency(best.latency_seconds),
    format.rate(best.flops, best.latency_seconds),
    peakShare(best),
  ]));
}

// A link from a job names its target, threads and sizes, and no other record may stand in for that one.
// Sizes count by position, since two DAGs with one key may name them differently.
function chosenBy(query, bests) {
  const sizes = query.has("dims") && `${Object.values(JSON.parse(query.get("dims")))}`;
  const fits = (best) => (sizes === false || sizes === `${Object.values(best.dims)}`)
    && ["target", "threads"].every((name) => !query.has(name) || query.get(name) === `${best[name]}`);
  return bests.find(({ id }) => id === query.get("record")) ?? largest(bests.filter(fits));
}

const userTable = (models) => table(["Model", "Layers"], models.map((use) =>
  [link(`models/${use.id}`, use.name), h("span", { class: "mono" }, format.some(use.layers, 12))]));

export function workloadPage(page) {
  let explained;
  page.poll(10, async () => {
    const workload = await get(`workloads/${page.id}`, page.signal);
    const [best, names] = [chosenBy(page.query, workload.bests), namesOf(workload, page.query.get("model"))];
    if (best && best.id !== explained?.id) explained = await explain(page, best);
    const tensors = workload.access.map((tensor) => ({ ...tensor, shape: tensor.shape.map((extent) => format.renamed(extent, names)) }));
    const untuned = workload.bests.length ? "There is no record for that target and size yet. The others are listed below." : "This workload has not been tuned yet.";
    show(page.root,
      h("div", { class: "heading" }, titled(h("h1", {}, nameOf(workload)), workload.workload_key)),
      best ? [
        tiles([
          ["Best", format.latency(best.latency_seconds), slotOf(best, names)],
          ["Rate", format.rate(best.flops, best.latency_seconds), format.count(best.flops, "operation")],
          ["Share of peak", best.peak_share == null ? format.NONE : format.percent(best.peak_share),
            best.peak_share > 1 ? "of float32 arithmetic, which Winograd and integers can beat" : "of its cores' float32 arithmetic"],
        ]),
        card("Best loop nest", h("p", { class: "muted" }, slotOf(best, names)),
          h("pre", { class: "nest" }, highlight(format.renamed(explained.loop_nest, names)))),
        scheduleCard(workload, explained),
        explained.history.length > 1 && card("Each new best", history(explained.history)),
      ] : card("Best loop nest", empty(untuned)),
      workload.bests.length > 0 && card("Best records", recordTable(page, workload.bests, best, names)),
      workload.models.length > 0 && card("Used by", userTable(workload.models)),
      card("DAG", h("div", { class: "scroll" }, drawDag(tensors))),
      card("Access analysis", accessTable(tensors)),
      card("Definition", h("pre", {}, format.renamed(workload.text, names))));
  });
}
