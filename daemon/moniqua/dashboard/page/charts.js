// Curves of one node's history, over the time that it has trained. All are read at the same moment.

import { linear, logarithmic, times } from "./axes.js";
import { html, svg } from "./dom.js";
import * as format from "./format.js";

const CHARTS = [
  { title: "Training loss", fields: ["loss"], show: format.figure, axis: logarithmic, empty: "No steps here yet." },
  { title: "Held-out accuracy", fields: ["accuracy"], show: format.percent, axis: (values) => linear(values, true), repeats: true, empty: "No accuracy measured here." },
  { title: "Widest gap to a peer", fields: ["gap"], show: format.share, axis: logarithmic, empty: "No peer yet." },
  { title: "Traffic", fields: ["bytes_sent", "bytes_received"], names: ["sent", "received"], show: format.bytes, axis: linear, empty: "Nothing yet." },
];
const HEIGHT = 150;
const [LEFT, RIGHT, TOP, BOTTOM] = [52, 8, 8, 22];
const STRIDES = { ArrowLeft: -1, ArrowDown: -1, ArrowRight: 1, ArrowUp: 1, PageDown: -10, PageUp: 10, Home: -Infinity, End: Infinity };

const endOf = (history) => Math.max(history.at(-1)?.seconds ?? 0, 5);

// One row for each moment. Rows repeat an accuracy until the next is measured, and those would make stairs.
function rowsOf(chart, history) {
  const [main] = chart.fields;
  return history
    .filter((row) => row[main] != null)
    .filter((row, at, all) => row.seconds !== all[at + 1]?.seconds)
    .filter((row, at, all) => !chart.repeats || at === all.length - 1 || row[main] !== all[at - 1]?.[main]);
}

function nearest(rows, seconds) {
  const distance = (row) => Math.abs(row.seconds - seconds);
  return seconds == null ? rows.at(-1) : rows.reduce((a, b) => (distance(b) <= distance(a) ? b : a));
}

// The moment under a pointer that is over a plot.
export function momentAt(plot, history, { clientX }) {
  const { left, width } = plot.getBoundingClientRect();
  return (endOf(history) * (clientX - left - LEFT)) / (width - LEFT - RIGHT);
}

// The moment that a key moves to. It is null for the present, and undefined if the key does nothing here.
export function momentAfter(plot, history, moment, key) {
  const rows = rowsOf(CHARTS[plot.dataset.chart], history);
  if (key === "Escape") return null;
  if (!(key in STRIDES) || !rows.length) return undefined;
  const at = Math.max(rows.indexOf(nearest(rows, moment)) + STRIDES[key], 0);
  return at < rows.length - 1 ? rows[at].seconds : null;
}

function picture(chart, rows, axis, end, width, marked, cursor) {
  const floor = HEIGHT - BOTTOM;
  const x = (seconds) => LEFT + ((width - LEFT - RIGHT) * seconds) / end;
  const y = (value) => floor - (floor - TOP) * axis.height(value);
  const curves = chart.fields.map((field, at) => {
    const points = rows.map((row) => `${x(row.seconds).toFixed(1)},${y(row[field]).toFixed(1)}`).join(" ");
    const area = `${x(rows[0].seconds)},${floor} ${points} ${x(rows.at(-1).seconds)},${floor}`;
    return svg("g", { class: `series${at}` },
      !at && svg("polygon", { points: area }),
      svg("polyline", { points }),
      svg("circle", { cx: x(marked.seconds), cy: y(marked[field]), r: 3.5 }));
  });
  return svg("svg", { width, height: HEIGHT, "aria-hidden": "true" },
    svg("g", { class: "levels" }, axis.levels.map((level) => [
      svg("line", { x1: LEFT, x2: width - RIGHT, y1: y(level), y2: y(level) }),
      svg("text", { x: LEFT - 8, y: y(level) + 4, "text-anchor": "end" }, chart.show(level)),
    ])),
    svg("g", {}, times(end, (width - LEFT) / 70).map((seconds) =>
      svg("text", { x: x(seconds), y: HEIGHT - 4, "text-anchor": x(seconds) > width - 32 ? "end" : "middle" },
        format.duration(seconds)))),
    curves,
    cursor && svg("line", { class: "cursor", x1: x(marked.seconds), x2: x(marked.seconds), y1: TOP, y2: floor }));
}

// `moment` is the time that the user points at, if any. `absence` says why there is no history.
export function charts(history, width, moment, absence) {
  return CHARTS.map((chart, index) => {
    const card = (note, readings, plot) =>
      html("section", { class: "chart" }, html("h3", {}, chart.title, html("span", {}, note)), html("p", { class: "readings" }, readings), plot);
    const rows = rowsOf(chart, history);
    if (!rows.length) return card("", null, html("div", { class: "plot" }, html("p", { class: "empty" }, absence ?? chart.empty)));
    const axis = chart.axis(chart.fields.flatMap((field) => rows.map((row) => row[field])));
    const marked = nearest(rows, moment);
    const when = `at ${format.duration(marked.seconds)}`;
    const figures = chart.fields.map((field, at) => [chart.show(marked[field]), chart.names ? ` ${chart.names[at]}` : ""]);
    // As a slider, it takes the arrow keys, and a screen reader speaks each value.
    const slider = {
      class: "plot", "data-chart": index, tabindex: 0, role: "slider", "aria-label": chart.title,
      "aria-valuemin": 0, "aria-valuemax": rows.length - 1, "aria-valuenow": rows.indexOf(marked),
      "aria-valuetext": `${figures.map((figure) => figure.join("")).join(", ")} ${when}`,
    };
    return card(
      moment != null ? when : axis.logarithmic && "log scale",
      figures.map(([value, name], at) => html("b", { class: `series${at}` }, value, html("small", {}, name))),
      html("div", slider, picture(chart, rows, axis, endOf(history), width, marked, moment != null)));
  });
}
