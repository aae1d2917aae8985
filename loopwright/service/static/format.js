export const NONE = "–";

const digits = (value) => (value >= 100 ? value.toFixed(0) : value.toPrecision(3));

export function latency(seconds) {
  if (seconds == null) return NONE;
  if (seconds >= 1) return `${digits(seconds)} s`;
  if (seconds >= 1e-3) return `${digits(seconds * 1e3)} ms`;
  if (seconds >= 1e-6) return `${digits(seconds * 1e6)} µs`;
  return seconds ? `${digits(seconds * 1e9)} ns` : "0";
}

export function duration(seconds) {
  if (seconds < 10) return `${+seconds.toFixed(1)} s`;
  if (seconds < 180) return `${Math.round(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

export const rate = (flops, seconds = 1) =>
  flops && seconds ? `${digits(flops / seconds / 1e9)} GFLOP/s` : NONE;

export const times = (ratio) => (ratio ? `${ratio.toFixed(2)}×` : NONE);
export const percent = (share) => `${Math.round(share * 100)}%`;
export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
export const some = (items, most) => [...items.slice(0, most), ...(items.length > most ? ["…"] : [])].join(", ");

export function bytes(number) {
  const power = Math.min(Math.floor(Math.log10(number || 1) / 3), 3);
  return `${+digits(number / 1000 ** power)} ${["B", "kB", "MB", "GB"][power]}`;
}

// A model's kernels call their dimensions d0, d1 and so on. `names` says what those stand for.
export function renamed(text, names = {}) {
  return `${text}`.replaceAll(/\bd\d+\b/g, (dim, at, whole) => {
    const name = names[dim] ?? dim;
    const isAlone = /(^|[[(]|, )$/.test(whole.slice(0, at)) && /^($|[\]),])/.test(whole.slice(at + dim.length));
    return isAlone || !name.includes(" ") ? name : `(${name})`;
  });
}

export const shape = (extents, names) => `[${extents.map((extent) => renamed(extent ?? "?", names)).join(", ")}]`;
export const sizes = (dims, names) =>
  Object.entries(dims).map(([dim, size]) => `${renamed(dim, names)}=${size}`).join(", ");

export const moment = (seconds) =>
  new Date(seconds * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

export const error = (value) => (value ? (+value.toPrecision(3)).toExponential() : "0");
