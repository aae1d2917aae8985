import { action } from "./actions.js";
import { events, get, post, unless } from "./api.js";
import { chart, sparkline } from "./charts.js";
import { badge, card, empty, h, link, meter, show, table, tiles, titled } from "./dom.js";
import { jobForm } from "./form.js";
import * as format from "./format.js";
import { assumedBanner, coverage, goOn, isPartial, kernelCards, partialBanner, runCard, settingsOf, speedupRange } from "./measurements.js";
import { describePlan } from "./plans.js";

export const isActive = (job) => job.state === "queued" || job.state === "running";
const curveOf = (job) => job.curve.map((point) => [point.seconds, point.speedup]);
const speedupOf = (job) => job.curve.at(-1)?.speedup;

function progressOf(job) {
  if (job.state === "succeeded") return 1;
  const share = (used, limit) => (limit ? used / limit : 0);
  return Math.max(share(job.seconds, job.seconds_limit), share(job.trials, job.trials_limit));
}

const stateOf = (job) => (job.state === "succeeded" && isPartial(job) ? badge(coverage(job), "partial") : badge(job.state));
const cancelButton = (job) => isActive(job) && action("Cancel", job.id, () => post(`jobs/${job.id}/cancel`));

export const jobTable = (jobs) =>
  table(["Job", "State", "Progress", "Tuning curve", ">Speed-up", ">"], jobs.map((job) => [
    titled(link(`jobs/${job.id}`, job.title), job.waiting ?? job.error ?? `${job.target} · ${format.moment(job.created)}`),
    stateOf(job),
    meter(progressOf(job), format.count(job.trials, "trial")),
    sparkline(curveOf(job), job.seconds_limit ?? 0),
    speedupRange(job),
    cancelButton(job),
  ]), "jobs");

export function jobList(page) {
  const list = h("div");
  page.root.append(h("h1", {}, "Jobs"), h("div", { class: "columns" }, list, jobForm()));
  page.poll(1, async () => {
    const jobs = await get(`jobs?limit=25${page.cursor}`, page.signal);
    show(list, card(null,
      jobs.items.length ? jobTable(jobs.items) : empty("No jobs yet. Start one with the form, or with POST /v1/jobs."),
      jobs.next && h("p", { class: "more" }, link(`jobs?cursor=${jobs.next}`, "Older jobs →"))));
  });
}

function banners(job, plan) {
  const hasEnded = !isActive(job) && job.state !== "failed";
  return h("div", { class: "stack" },
    job.waiting && h("p", { class: "banner" }, job.waiting),
    job.error && h("p", { class: "banner failed" }, job.error),
    hasEnded && isPartial(job) && partialBanner(job, job.id),
    job.preparing && job.state === "running" && !job.waiting
      && h("p", { class: "banner" }, `A worker is running the model on its samples${job.tolerance ? ", to choose a form for each layer" : ""}.`),
    plan && h("p", { class: "banner plan" }, `This job tunes ${describePlan(plan)}.`),
    !job.preparing && assumedBanner(job),
    hasEnded && h("div", { class: "actions" },
      job.model && h("a", { class: "button primary", href: `#/models/${job.model}?job=${job.id}` }, "Get the executable"),
      !isPartial(job) && goOn(job.id)));
}

function describeJob(job, plan) {
  const facts = [...settingsOf(job), format.moment(job.created), job.id];
  const axes = {
    right: job.seconds_limit ?? 0,
    bottom: 1,
    label: "Speed-up over time",
    formatX: (seconds) => `${seconds} s`,
    formatY: format.times,
  };
  const speedup = isPartial(job) ? [format.times(speedupOf(job)), "of the measured kernels alone"]
    : [speedupRange(job), "over the starting schedules"];
  return [
    h("div", { class: "heading" },
      titled(h("h1", {}, job.model ? link(`models/${job.model}`, job.title) : job.title), facts.filter(Boolean).join(" · ")),
      stateOf(job), cancelButton(job)),
    banners(job, plan),
    tiles([
      ["Speed-up", ...speedup],
      ["Measured", coverage(job)],
      ["Trials", job.trials.toLocaleString("en"), job.trials_limit && `of ${job.trials_limit}`],
      ["Time spent", format.duration(job.seconds), job.seconds_limit && `of ${format.duration(job.seconds_limit)}`],
    ]),
    runCard(job),
    card("Tuning curve", job.curve.length ? chart(curveOf(job), axes) : empty("Nothing has been measured yet.")),
    kernelCards(job, job.model),
  ];
}

export function jobPage(page) {
  let job, plans;
  page.poll(1, async () => {
    if (job && !isActive(job) && (plans || !job.plan)) return;
    for await (job of events(`jobs/${page.id}/events`, page.signal)) {
      page.reachable();
      if (job.plan) plans ??= (await unless(404, get(`models/${job.model}/plans`, page.signal)))?.items ?? [];
      show(page.root, describeJob(job, plans?.find(({ id }) => id === job.plan)));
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
