import { get } from "./api.js";
import { chart } from "./charts.js";
import { FLAGS, drawDag, typeOf } from "./dag.js";
import { badge, card, empty, h, link, meter, muted, show, table, tiles, titled } from "./dom.js";
import * as format from "./format.js";

const nameOf = (workload) => workload.name ?? workload.outputs.join(", ");
const largest = (bests) => bests.toSorted((a, b) => b.flops - a.flops || a.latency_seconds - b.latency_seconds)[0];

const peakShare = (best) =>
  best?.peak_share == null ? muted(format.NONE) : meter(best.peak_share, format.percent(best.peak_share));

const slotOf = (best) =>
  [best.target, format.count(best.threads, "thread"), format.sizes(best.dims)].filter(Boolean).join(" · ");

export function workloadList(page) {
  page.poll(5, async () => {
    const workloads = await get(`workloads?limit=50${page.cursor}`, page.signal);
    const rows = workloads.items.map((workload) => {
      const best = largest(workload.bests);
      return [
        titled(link(`workloads/${workload.workload_key}`, nameOf(workload)), workload.inputs.join(", ")),
        h("small", {}, best ? slotOf(best) : "not tuned"),
        format.latency(best?.latency_seconds),
        format.rate(best?.flops, best?.latency_seconds),
        peakShare(best),
      ];
    });
    show(page.root, h("h1", {}, "Workloads"), card(null,
      rows.length ? table(["Workload", "Tuned for", ">Best", ">Rate", "Share of peak"], rows)
        : empty("No workloads yet. They appear when a model is uploaded or a job is submitted."),
      workloads.next && h("p", { class: "more" }, link(`workloads?cursor=${workloads.next}`, "More →"))));
  });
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

async function explain(page, record) {
  const query = new URLSearchParams({ target: record.target, threads: record.threads, explain: true });
  if (Object.keys(record.dims).length) query.set("dims", JSON.stringify(record.dims));
  const best = await get(`workloads/${page.id}/best?${query}`, page.signal);
  return [
    card("Best loop nest", h("p", { class: "muted" }, slotOf(best)), h("pre", { class: "nest" }, highlight(best.loop_nest))),
    best.rules && card("Sketch rules", h("pre", {}, best.rules)),
    best.history.length > 1 && card("Each new best", history(best.history)),
  ];
}

function recordTable(page, bests, chosen) {
  return table(["Tuned for", "Measured", ">Best", ">Rate", "Share of peak"], bests.map((best) => [
    best === chosen ? h("strong", {}, slotOf(best)) : link(`workloads/${page.id}?record=${best.id}`, slotOf(best)),
    muted(`${best.machine} · ${format.moment(best.created)}`),
    format.latency(best.latency_seconds),
    format.rate(best.flops, best.latency_seconds),
    peakShare(best),
  ]));
}

export function workloadPage(page) {
  let explained = { id: null, cards: [] };
  page.poll(10, async () => {
    const workload = await get(`workloads/${page.id}`, page.signal);
    const best = workload.bests.find(({ id }) => id === page.query.get("record")) ?? largest(workload.bests);
    if (best && best.id !== explained.id) explained = { id: best.id, cards: await explain(page, best) };
    show(page.root,
      h("div", { class: "heading" }, titled(h("h1", {}, nameOf(workload)), workload.workload_key)),
      best && tiles([
        ["Best", format.latency(best.latency_seconds), slotOf(best)],
        ["Rate", format.rate(best.flops, best.latency_seconds), format.count(best.flops, "operation")],
        ["Share of peak", best.peak_share == null ? format.NONE : format.percent(best.peak_share),
          best.peak_share > 1 ? "of float32 arithmetic, which Winograd and integers can beat" : "of its cores' float32 arithmetic"],
      ]),
      card("DAG", h("div", { class: "scroll" }, drawDag(workload.access))),
      best ? explained.cards.map((section) => section && section.cloneNode(true))
        : card("Best loop nest", empty("This workload has not been tuned yet.")),
      card("Access analysis", accessTable(workload.access)),
      card("Definition", h("pre", {}, workload.text)),
      best && card("Best records", recordTable(page, workload.bests, best)));
  });
}
