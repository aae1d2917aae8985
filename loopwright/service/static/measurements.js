// What a job's page and a model's page both show: runs, kernels, and what is still to be measured.
import { startJob } from "./api.js";
import { action } from "./actions.js";
import { card, h, link, meter, muted, table, titled } from "./dom.js";
import * as format from "./format.js";

export const isPartial = (job) => job.kernels_measured < job.kernels_total;
export const coverage = (job) => `${job.kernels_measured} of ${format.count(job.kernels_total, "kernel")}`;

export const settingsOf = (job) => [
  job.target,
  job.threads && format.count(job.threads, "thread"),
  job.tolerance !== null && `tolerance ${format.error(job.tolerance)}`,
  job.carry && "carried state",
].filter(Boolean);

export const goOn = (job) =>
  action("Go on tuning", job, () => startJob(`jobs/${job}/continue`, {}));

export const partialBanner = (measured, job) =>
  h("div", { class: "banner offer" },
    h("span", {}, `Tuning reached ${coverage(measured)}. The others have borrowed or default schedules.`), goOn(job));

export function assumedBanner({ defaulted_dims: assumed }) {
  return Object.keys(assumed).length > 0 && h("p", { class: "banner" },
    `These sizes were not given, and are assumed: ${format.sizes(assumed)}. If yours differ, tune again and give them.`);
}

const sizesOf = (run, assumed) => Object.entries(run.dims)
  .map(([name, size]) => `${name}=${size}${Object.hasOwn(assumed, name) ? " (assumed)" : ""}`).join(", ");

export function speedupRange({ runs }) {
  const known = runs.map((run) => run.speedup).filter(Boolean);
  if (known.length < runs.length) return format.NONE;
  return [...new Set([Math.min(...known), Math.max(...known)].map(format.times))].join(" – ");
}

export const runCard = (job) =>
  card("One run",
    h("p", { class: "muted" }, isPartial(job) ? "It is known once every kernel has been measured." : "The sum of its kernels' times."),
    table(["Sizes", ">At first", ">Now", ">Speed-up"], job.runs.map((run) => [
      sizesOf(run, job.defaulted_dims) || "Fixed sizes",
      muted(format.latency(run.first_seconds)),
      format.latency(run.best_seconds),
      format.times(run.speedup),
    ]), "runs"));

function kernelRow(job, model, kernel, share) {
  const slot = { target: job.target, dims: JSON.stringify(kernel.dims) };
  const query = new URLSearchParams({ ...slot, ...(job.threads && { threads: job.threads }), ...(model && { model }) });
  const shapes = kernel.shapes.slice(0, 2).map((shape) => format.shape(shape, kernel.dim_names)).join(" ");
  const layer = kernel.layers[0] && `${kernel.layers[0]}${kernel.layers.length > 1 ? " and others" : ""}`;
  const facts = [layer, shapes, format.sizes(kernel.dims, kernel.dim_names), kernel.error, kernel.worker && `on ${kernel.worker}`];
  return [
    titled(link(`workloads/${kernel.workload_key}?${query}`, kernel.name), facts.filter(Boolean).join(" · ")),
    kernel.calls,
    kernel.trials,
    muted(format.latency(kernel.first_seconds)),
    format.latency(kernel.best_seconds),
    format.rate(kernel.flops, kernel.best_seconds ?? 0),
    kernel.best_seconds ? meter(share, format.percent(share)) : muted("not measured"),
  ];
}

// One table for each combination of sizes, since a share is of one run.
export function kernelCards(job, model) {
  return job.runs.map((run, place) => {
    const all = job.kernels.flatMap((kernel) => kernel.timings.flatMap((timing) =>
      timing.scenarios.filter(([at]) => at === place).map(([, calls]) => ({ ...kernel, ...timing, calls }))));
    const cost = (kernel) => kernel.calls * (kernel.best_seconds ?? 0);
    const total = all.reduce((sum, kernel) => sum + cost(kernel), 0) || 1;
    const rows = all.toSorted((a, b) => cost(b) - cost(a)).map((kernel) => kernelRow(job, model, kernel, cost(kernel) / total));
    const share = isPartial(job) ? "Share of the measured time" : "Share of the time";
    const at = sizesOf(run, job.defaulted_dims);
    return card(at ? `Kernels at ${at}` : "Kernels",
      table(["Kernel", ">Calls", ">Trials", ">At first", ">Best", ">Rate", share], rows, "kernels"));
  });
}
