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
    ys.map((value) => [
      svg("line", { class: "grid", x1: left, x2: width - 24, y1: y(value), y2: y(value) }),
      svg("text", { x: left - 10, y: y(value) + 4, "text-anchor": "end" }, formatY(value)),
    ]),
    xs.map((value) => svg("text", { x: x(value), y: floor + 22, "text-anchor": "middle" }, formatX(value))),
    staircase(points, x, y, floor));
}
