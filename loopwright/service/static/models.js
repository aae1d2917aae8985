import { action } from "./actions.js";
import { get, remove, unless } from "./api.js";
import { card, empty, h, link, muted, show, table, tiles, titled } from "./dom.js";
import { executableCard, optionsOf } from "./executable.js";
import { jobForm } from "./form.js";
import * as format from "./format.js";
import { isActive, jobTable } from "./jobs.js";
import { assumedBanner, coverage, isPartial, kernelCards, partialBanner, runCard, settingsOf, speedupRange } from "./measurements.js";
import { planCard } from "./plans.js";

const typeOf = (port) => `${port.name}: ${port.dtype ?? "?"}${port.shape ? format.shape(port.shape) : ""}`;

export function modelList(page) {
  page.poll(5, async () => {
    const models = await get(`models?limit=100${page.cursor}`, page.signal);
    const rows = models.items.toSorted((a, b) => b.created - a.created).map((model) => [
      titled(link(`models/${model.id}`, model.name), format.some(model.inputs.map(typeOf), 3)),
      model.workload_keys.length,
      format.bytes(model.bytes),
      format.moment(model.created),
    ]);
    show(page.root, h("h1", {}, "Models"), card(null,
      rows.length ? table(["Model", ">Kernels", ">Size", ">Uploaded"], rows)
        : empty("No models yet. Upload one with the form under Jobs."),
      models.next && h("p", { class: "more" }, link(`models?cursor=${models.next}`, "More →"))));
  });
}

// `samples` is null for a token that may not see them.
function sampleCard(page, samples) {
  if (!samples) return card("Sample inputs", muted("Only the read-write token can see them."));
  const forget = (label, path) => action(label, path, () => remove(path).then(page.refresh));
  const rows = samples.items.map((sample) => [
    titled(format.some(sample.inputs.map(typeOf), 3), format.moment(sample.created)),
    format.bytes(sample.bytes),
    forget("Delete", `models/${page.id}/samples/${sample.id}`),
  ]);
  return card("Sample inputs", rows.length
    ? [table(["Sample", ">Size", ">"], rows, "samples"), forget("Delete all samples", `models/${page.id}/samples`)]
    : muted("None. They give a job its sizes, and a tolerance needs at least two."));
}

function portCard(model) {
  const rows = [["input", model.inputs], ["output", model.outputs]]
    .flatMap(([role, ports]) => ports.map((port) => [h("span", { class: "mono" }, typeOf(port)), muted(role)]));
  return card("Inputs and outputs", table(["Tensor", ">"], rows));
}

function deleteButton(model) {
  return action("Delete model", model.id, async () => {
    if (!confirm(`Delete ${model.name} and its samples? Its jobs and records stay.`)) return;
    await remove(`models/${model.id}`);
    location.hash = "#/models";
  });
}

function summary(profile, jobs) {
  if (!profile) return h("p", { class: "banner" }, "No job has measured this model yet, so its kernels have borrowed or default schedules.");
  return [
    isPartial(profile) && !jobs.some(isActive) && partialBanner(profile, profile.job),
    assumedBanner(profile),
    tiles([
      ["Speed-up", speedupRange(profile), profile.tolerance ? "from tuning, on top of its plan's" : "since its first job"],
      ["Measured", coverage(profile), settingsOf(profile).join(" · ")],
    ]),
  ];
}

export function modelPage(page) {
  const form = jobForm(page.id);
  const [top, left] = [h("div", { class: "stack" }), h("div", { class: "stack" })];
  const below = h("div", { class: "stack" });
  const columns = h("div", { class: "columns" }, left, form);
  const job = page.query.get("job");
  let mayListSamples = true;
  let picked; // a tolerance, or null for none; until the reader picks, it is that of the job
  const choose = (tolerance) => {
    picked = tolerance;
    left.querySelector(".action").replaceWith(h("div")); // it would download the former choice
    page.refresh().catch(() => {}); // the next poll reports a failure
  };
  page.poll(2, async () => {
    const at = (path) => get(`models/${page.id}${path}`, page.signal);
    const [model, profile, samples, jobs] = await Promise.all([
      at(""),
      unless(404, at(`/profile${job ? `?job=${encodeURIComponent(job)}` : ""}`)),
      mayListSamples ? unless(403, at("/samples")) : null,
      get(`jobs?limit=25&model=${page.id}`, page.signal),
    ]);
    mayListSamples = Boolean(samples);
    const asked = picked;
    const options = optionsOf(profile, asked === undefined ? profile?.tolerance ?? null : asked);
    const { tolerance, target, threads } = options;
    const given = Object.entries({ tolerance, target, threads }).filter(([, value]) => value !== undefined);
    const plans = await at(`/plans?${new URLSearchParams(given)}`);
    if (asked !== picked) return;
    const chosen = plans.items.find(({ id }) => id === plans.chosen);
    const facts = `${format.bytes(model.bytes)} · ${format.moment(model.created)} · ${model.id.slice(0, 12)}`;
    show(top,
      h("div", { class: "heading" }, titled(h("h1", {}, model.name), facts), deleteButton(model)),
      h("div", { class: "stack" }, summary(profile, jobs.items)));
    show(left,
      executableCard(model, options, plans.items, chosen, choose),
      planCard(plans.items, chosen),
      profile && runCard(profile),
      card("Jobs", jobs.items.length ? jobTable(jobs.items) : muted("None yet.")));
    show(below, sampleCard(page, samples), profile && kernelCards(profile, model.id), portCard(model));
    if (!top.isConnected) page.root.append(top, columns, below);
  });
}
