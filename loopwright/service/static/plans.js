// The trade of error for speed: a model's plans, as a plot and a table.
import { scatter } from "./charts.js";
import { badge, card, h, table, titled } from "./dom.js";
import * as format from "./format.js";

const isExact = (plan) => plan.sites.every((site) => site.form === "exact");
const measureOf = (plan) => (plan.metric === "norm" ? "" : ` by ${plan.metric}`);

const formsOf = (plan) => [...Map.groupBy(plan.sites, (site) => site.form)]
  .map(([form, sites]) => `${sites.length} ${form}`).join(", ");

export function describePlan(plan) {
  const tolerance = `${format.error(plan.tolerance)}${measureOf(plan)}`;
  if (isExact(plan)) return `the exact model: no narrower form is both faster and within the tolerance of ${tolerance}`;
  return `the plan for a tolerance of ${tolerance}: an error of ${format.error(plan.error)} on `
    + `${format.count(plan.samples, "sample")}, at ${format.times(plan.speedup)} the exact model's speed (layers: ${formsOf(plan)})`;
}

export function planCard(plans, chosen) {
  if (!plans.length) return null;
  // Errors under different metrics do not share an axis.
  const plotted = plans.filter((plan) => plan.metric === (chosen ?? plans[0]).metric);
  const points = [
    ...plotted.flatMap((plan) => plan.points).map((point) => ({ ...point, kind: "tried" })),
    ...plotted.map((plan) => ({ ...plan, name: `tolerance ${format.error(plan.tolerance)}`, kind: plan === chosen ? "chosen" : "dot" })),
  ].filter((point) => point.error > 0);
  const rows = plans.map((plan) => [
    titled(`${format.error(plan.tolerance)}${measureOf(plan)}`, `${plan.target} · ${format.count(plan.threads, "thread")}`),
    formsOf(plan) || "none to narrow",
    format.error(plan.error),
    format.times(plan.speedup),
    plan === chosen && badge("in the download", "succeeded"),
  ]);
  return card("Error against speed",
    h("p", { class: "muted" }, "Speed is against the exact model, both before tuning. Rings are other mixtures of forms that were tried, with estimated speeds."),
    points.length > 0 && scatter(points, format),
    table(["Tolerance", "Layers", ">Error", ">Speed-up", ">"], rows, "plans"));
}
