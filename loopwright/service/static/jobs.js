import { events, get, post } from "./api.js";
import { chart, sparkline } from "./charts.js";
import { badge, card, empty, h, link, meter, muted, show, table, tiles, titled } from "./dom.js";
import { jobForm } from "./form.js";
import * as format from "./format.js";

const isActive = (job) => job.state === "queued" || job.state === "running";
const curveOf = (job) => job.curve.map((point) => [point.seconds, point.speedup]);
const speedupOf = (job) => job.curve.at(-1)?.speedup;

function progressOf(job) {
  if (job.state === "succeeded") return 1;
  const share = (used, limit) => (limit ? used / limit : 0);
  return Math.max(share(job.seconds, job.seconds_limit), share(job.trials, job.trials_limit));
}

function cancelButton(job) {
  const onclick = () => post(`jobs/${job.id}/cancel`).catch((refusal) => alert(refusal.message));
  return isActive(job) && h("button", { "data-job": job.id, onclick }, "Cancel");
}

export function jobList(page) {
  const list = h("div");
  page.root.append(h("h1", {}, "Jobs"), h("div", { class: "columns" }, list, jobForm()));
  page.poll(1, async () => {
    const jobs = await get(`jobs?limit=25${page.cursor}`, page.signal);
    const rows = jobs.items.map((job) => [
      titled(link(`jobs/${job.id}`, job.title), job.waiting ?? job.error ?? `${job.target} · ${format.moment(job.created)}`),
      badge(job.state),
      meter(progressOf(job), format.count(job.trials, "trial")),
      sparkline(curveOf(job), job.seconds_limit ?? 0),
      format.times(speedupOf(job)),
      cancelButton(job),
    ]);
    show(list, card(null,
      rows.length ? table(["Job", "State", "Progress", "Tuning curve", ">Speed-up", ">"], rows)
        : empty("No jobs yet. Start one with the form, or with POST /v1/jobs."),
      jobs.next && h("p", { class: "more" }, link(`jobs?cursor=${jobs.next}`, "Older jobs →"))));
  });
}

// One run at the last combination of sizes, or null until every kernel has been timed.
function oneRun(job, field) {
  let total = 0;
  for (const timing of job.kernels.flatMap((kernel) => kernel.timings)) {
    for (const [scenario, calls] of timing.scenarios) {
      if (scenario !== job.dims.length - 1) continue;
      if (timing[field] == null) return null;
      total += calls * timing[field];
    }
  }
  return total;
}

function kernelTable(job) {
  const all = job.kernels.flatMap((kernel) => kernel.timings.map((timing) => ({ ...kernel, ...timing })));
  const cost = (kernel) => kernel.weight * (kernel.best_seconds ?? 0);
  const total = all.reduce((sum, kernel) => sum + cost(kernel), 0) || 1;
  const rows = all.toSorted((a, b) => cost(b) - cost(a)).map((kernel) => [
    titled(link(`workloads/${kernel.workload_key}`, kernel.name),
      [format.sizes(kernel.dims), kernel.error, kernel.worker && `on ${kernel.worker}`].filter(Boolean).join(" · ")),
    kernel.weight,
    kernel.trials,
    muted(format.latency(kernel.first_seconds)),
    format.latency(kernel.best_seconds),
    format.rate(kernel.flops, kernel.best_seconds ?? 0),
    meter(cost(kernel) / total, format.percent(cost(kernel) / total)),
  ]);
  return table(["Kernel", ">Calls", ">Trials", ">At first", ">Best", ">Rate", "Share of the time"], rows);
}

function describeJob(job) {
  const [first, best] = [oneRun(job, "first_seconds"), oneRun(job, "best_seconds")];
  const facts = [job.target, job.threads && format.count(job.threads, "thread"), format.moment(job.created), job.id];
  const axes = {
    right: job.seconds_limit ?? 0,
    bottom: 1,
    label: "Speed-up over time",
    formatX: (seconds) => `${seconds} s`,
    formatY: format.times,
  };
  return [
    h("div", { class: "heading" },
      titled(h("h1", {}, job.title), facts.filter(Boolean).join(" · ")), badge(job.state), cancelButton(job)),
    h("div", {},
      job.waiting && h("p", { class: "banner" }, job.waiting),
      job.error && h("p", { class: "banner failed" }, job.error)),
    tiles([
      ["Speed-up", format.times(speedupOf(job)), "over the starting schedules"],
      ["One run", format.latency(best), first && [`from ${format.latency(first)}`, format.sizes(job.dims.at(-1))].filter(Boolean).join(" · ")],
      ["Trials", job.trials.toLocaleString("en"), job.trials_limit ? `of ${job.trials_limit}` : format.count(job.kernels.length, "kernel")],
      ["Time spent", format.duration(job.seconds), job.seconds_limit && `of ${format.duration(job.seconds_limit)}`],
    ]),
    card("Tuning curve", job.curve.length ? chart(curveOf(job), axes) : empty("Nothing has been measured yet.")),
    card("Kernels", kernelTable(job)),
  ];
}

export function jobPage(page) {
  let job;
  page.poll(1, async () => {
    if (job && !isActive(job)) return;
    for await (job of events(`jobs/${page.id}/events`, page.signal)) {
      page.reachable();
      show(page.root, describeJob(job));
    }
  });
}

export function workerList(page) {
  page.poll(2, async () => {
    const rows = (await get("workers", page.signal)).items.map((worker) => [
      titled(worker.machine, `${worker.id} · process ${worker.pid} · version ${worker.version}`),
      worker.target,
      worker.threads,
      format.rate(worker.peak_flops),
      worker.job ? link(`jobs/${worker.job}`, badge("tuning", "running")) : badge("idle"),
      format.moment(worker.started),
      `${Math.round(worker.silent_seconds)} s ago`,
    ]);
    show(page.root, h("h1", {}, "Workers"), card(null,
      rows.length ? table(["Machine", "Target", ">Threads", ">Peak", "State", "Started", ">Heartbeat"], rows)
        : empty("No worker is running. Start one with “loopwright worker --records …”.")));
  });
}
