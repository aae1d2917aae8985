// Draws a DAG from left to right, one column for each depth; on a narrow screen, downwards.
import { isNarrow, svg } from "./dom.js";

const [WIDTH, HEIGHT, GAP_X, GAP_Y, LETTERS] = [176, 70, 44, 18, 22];

export const FLAGS = {
  needs_multi_level_tiling: "tiled",
  is_strictly_inlineable: "inlineable",
  is_injective: "injective",
  is_output: "output",
};

const clip = (text) => (text.length > LETTERS ? `${text.slice(0, LETTERS - 1)}…` : text);
export const typeOf = (tensor) => `${tensor.dtype}[${tensor.shape.join(", ")}]`;

function depths(tensors) {
  const depth = new Map();
  for (const tensor of tensors) {
    const sources = Object.keys(tensor.read_from).map((name) => depth.get(name));
    depth.set(tensor.name, tensor.kind === "computed" ? Math.max(0, ...sources) + 1 : 0);
  }
  // An input sits just before its first reader, which keeps its edge short.
  for (const tensor of tensors.filter((t) => t.kind !== "computed" && t.read_by.length)) {
    depth.set(tensor.name, Math.min(...tensor.read_by.map((name) => depth.get(name))) - 1);
  }
  return depth;
}

function layOut(tensors) {
  const depth = depths(tensors);
  const rows = [];
  const places = new Map();
  const computedFirst = tensors.toSorted((a, b) => (b.kind === "computed") - (a.kind === "computed"));
  for (const { name } of computedFirst) {
    const column = depth.get(name);
    rows[column] = (rows[column] ?? -1) + 1;
    places.set(name, { column, x: column * (WIDTH + GAP_X), y: rows[column] * (HEIGHT + GAP_Y) });
  }
  return places;
}

// An edge that skips columns runs in the gap above its source, clear of the nodes between.
function edge(from, to) {
  const [x1, y1, x2, y2] = [from.x + WIDTH, from.y + HEIGHT / 2, to.x - 1, to.y + HEIGHT / 2];
  const bend = (xa, ya, xb, yb) => `C${(xa + xb) / 2} ${ya} ${(xa + xb) / 2} ${yb} ${xb} ${yb}`;
  const lane = from.y - GAP_Y / 2;
  const path = to.column - from.column > 1
    ? `${bend(x1, y1, x1 + GAP_X, lane)}H${x2 - GAP_X}${bend(x2 - GAP_X, lane, x2 - 6, y2)}`
    : bend(x1, y1, x2 - 6, y2);
  return [
    svg("path", { class: "edge", d: `M${x1} ${y1}${path}` }),
    svg("path", { class: "arrow", d: `M${x2} ${y2}l-7 -4v8z` }),
  ];
}

function node(tensor, { x, y }) {
  const flags = Object.keys(FLAGS).filter((flag) => tensor[flag]).map((flag) => FLAGS[flag]);
  const shown = tensor.kind === "computed" ? flags : [tensor.kind];
  return svg("g", { class: `node ${tensor.kind} ${flags.join(" ")}`, transform: `translate(${x} ${y})` },
    svg("title", {}, `${tensor.name}: ${typeOf(tensor)}`),
    svg("rect", { width: WIDTH, height: HEIGHT, rx: 8 }),
    svg("text", { class: "name", x: 12, y: 22 }, clip(tensor.name)),
    svg("text", { class: "type", x: 12, y: 40 }, clip(`[${tensor.shape.join(", ")}]`)),
    svg("text", { class: "flags", x: 12, y: 58 }, shown.join(" · ")));
}

// One tensor a row. Edges arc beside the rows, the wider the farther they reach.
function drawDownwards(tensors) {
  const [pitch, margin] = [HEIGHT + GAP_Y, 110];
  const rows = new Map(tensors.map((tensor, row) => [tensor.name, row]));
  const arc = (from, to) => {
    const [y1, y2, x] = [from * pitch + HEIGHT * 0.7, to * pitch + HEIGHT * 0.3, WIDTH + Math.min(20 + 22 * (to - from), margin)];
    return [
      svg("path", { class: "edge", d: `M${WIDTH} ${y1}C${x} ${y1} ${x} ${y2} ${WIDTH + 7} ${y2}` }),
      svg("path", { class: "arrow", d: `M${WIDTH + 1} ${y2}l7 -4v8z` }),
    ];
  };
  const [width, height] = [WIDTH + margin, tensors.length * pitch];
  return svg("svg", { class: "dag", width, height, viewBox: `-2 -2 ${width} ${height}`, role: "img", "aria-label": "The DAG" },
    tensors.map((t, row) => Object.keys(t.read_from).map((name) => arc(rows.get(name), row))),
    tensors.map((tensor, row) => node(tensor, { x: 0, y: row * pitch })));
}

export function drawDag(tensors) {
  if (isNarrow()) return drawDownwards(tensors);
  const places = layOut(tensors);
  const extent = (axis) => Math.max(...[...places.values()].map((place) => place[axis]));
  const [width, height] = [extent("x") + WIDTH + 4, extent("y") + HEIGHT + GAP_Y];
  const viewBox = `-2 ${2 - GAP_Y} ${width} ${height}`;
  return svg("svg", { class: "dag", width, height, viewBox, role: "img", "aria-label": "The DAG" },
    tensors.map((t) => Object.keys(t.read_from).map((name) => edge(places.get(name), places.get(t.name)))),
    tensors.map((tensor) => node(tensor, places.get(tensor.name))));
}
