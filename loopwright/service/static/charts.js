import { isNarrow, svg } from "./dom.js";

// Round values that cover low to high in about `count` steps.
function ticks(low, high, count) {
  const rough = (high - low) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((multiple) => multiple * power >= rough * 0.999);
  const first = Math.floor(low / step + 1e-9);
  const length = Math.ceil(high / step - 1e-9) - first + 1;
  return Array.from({ length }, (_, i) => +((first + i) * step).toPrecision(10));
}

const scale = (low, high, from, to) => (value) =>
  +(from + ((value - low) / (high - low)) * (to - from)).toFixed(1);

// The best so far holds until it is beaten, so the line is drawn in steps.
function staircase(points, x, y, floor) {
  const line = points.map(([a, b], i) => (i ? `H${x(a)}V${y(b)}` : `M${x(a)} ${y(b)}`)).join("");
  const [lastX, lastY] = points.at(-1);
  return [
    svg("path", { class: "area", d: `${line}V${floor}H${x(points[0][0])}Z` }),
    svg("path", { class: "line", d: line }),
    svg("circle", { class: "dot", cx: x(lastX), cy: y(lastY), r: 3 }),
  ];
}

const gridLines = (values, y, left, width, label) => values.map((value) => [
  svg("line", { class: "grid", x1: left, x2: width - 24, y1: y(value), y2: y(value) }),
  svg("text", { x: left - 10, y: y(value) + 4, "text-anchor": "end" }, label(value)),
]);

export function sparkline(points, right) {
  const frame = { class: "sparkline", viewBox: "0 0 120 32", "aria-hidden": "true" };
  if (!points.length) return svg("svg", frame);
  const values = points.map(([, value]) => value);
  const x = scale(0, Math.max(right, points.at(-1)[0], 1e-3), 2, 116);
  const y = scale(Math.min(...values), Math.max(...values, 1.05), 27, 4);
  return svg("svg", frame, staircase(points, x, y, 32));
}

export function chart(points, { right, bottom, label, formatX, formatY }) {
  const [width, height, left, floor] = isNarrow() ? [330, 200, 58, 170] : [1100, 260, 64, 230];
  const values = points.map(([, value]) => value);
  const low = Math.min(bottom, ...values);
  const ys = ticks(low, Math.max(...values, low * 1.05, 1e-12), 4);
  const end = Math.max(right, points.at(-1)[0], 1);
  const xs = ticks(0, end, isNarrow() ? 4 : 10).filter((value) => value <= end);
  const x = scale(0, end, left, width - 24);
  const y = scale(ys[0], ys.at(-1), floor, 12);
  return svg("svg", { class: "chart", viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": label },
    gridLines(ys, y, left, width, formatY),
    xs.map((value) => svg("text", { x: x(value), y: floor + 22, "text-anchor": "middle" }, formatX(value))),
    staircase(points, x, y, floor));
}

// Speed-up against error, which is on a logarithmic axis. A point's `kind` is its class.
export function scatter(points, format) {
  const [width, height, left, floor] = isNarrow() ? [330, 220, 50, 176] : [820, 260, 56, 216];
  const [powers, speedups] = [points.map((point) => Math.log10(point.error)), points.map((point) => point.speedup)];
  const [first, last] = [Math.floor(Math.min(...powers)), Math.floor(Math.max(...powers)) + 1];
  const xs = ticks(first, last, Math.min(last - first, 5));
  const ys = ticks(Math.min(1, ...speedups), Math.max(1.1, ...speedups), 4);
  const [x, y] = [scale(xs[0], xs.at(-1), left, width - 24), scale(ys[0], ys.at(-1), floor, 12)];
  return svg("svg", { class: "chart", viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "Speed-up against error" },
    gridLines(ys, y, left, width, format.times),
    xs.map((power) => svg("text", { x: x(power), y: floor + 20, "text-anchor": "middle" }, `1e${power}`)),
    svg("text", { x: (left + width) / 2, y: floor + 38, "text-anchor": "middle" }, "error"),
    points.map((point, i) => svg("circle", { class: point.kind, cx: x(powers[i]), cy: y(point.speedup), r: point.kind === "tried" ? 3.5 : 6 },
      svg("title", {}, `${point.name || "a mixture"}: ${format.times(point.speedup)} at ${format.error(point.error)}`))));
}
