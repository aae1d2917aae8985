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
export const sizes = (dims) => Object.entries(dims).map((pair) => pair.join("=")).join(" ");

export const moment = (seconds) =>
  new Date(seconds * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
