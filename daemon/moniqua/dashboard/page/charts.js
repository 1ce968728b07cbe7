// Curves of one node's history, over the time that it has trained.

import { html, svg } from "./dom.js";
import * as format from "./format.js";

const CHARTS = [
  { title: "Training loss", fields: ["loss"], show: format.figure, empty: "No steps here yet." },
  { title: "Held-out accuracy", fields: ["accuracy"], show: format.percent, floats: true, repeats: true, empty: "No held-out score yet. See --eval-data." },
  { title: "Widest gap to a peer", fields: ["gap"], show: format.percent, empty: "No peer yet." },
  { title: "Traffic", fields: ["bytes_sent", "bytes_received"], names: ["sent", "received"], show: format.bytes },
];
const HEIGHT = 164;
const [LEFT, RIGHT, TOP, BOTTOM] = [52, 8, 8, 22];
const TIME_STEPS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400];

// The least of 1, 2 or 5 times a power of ten that reaches `least`.
function round(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= least * 0.999999);
}

function multiples(step, from, to) {
  return Array.from({ length: Math.max(to - from + 1, 0) }, (_, at) => (from + at) * step);
}

function plot(chart, rows, width, pointed) {
  const values = chart.fields.flatMap((field) => rows.map((row) => row[field]));
  const high = Math.max(...values);
  const low = chart.floats ? Math.min(...values, Math.max(high - 0.02, 0)) : Math.min(...values, 0);
  const step = round((high - low || 1) / 4);
  const first = Math.floor(low / step);
  const levels = multiples(step, first, Math.max(Math.ceil(high / step - 1e-9), first + 1));
  const end = Math.max(rows.at(-1).seconds, 5);
  const least = end / Math.max((width - LEFT) / 70, 1);
  const timeStep = TIME_STEPS.find((seconds) => seconds >= least) ?? 86400 * round(least / 86400);
  const x = (seconds) => LEFT + ((width - LEFT - RIGHT) * seconds) / end;
  const y = (value) => TOP + ((HEIGHT - TOP - BOTTOM) * (levels.at(-1) - value)) / (levels.at(-1) - levels[0]);
  const distance = (row) => Math.abs(x(row.seconds) - pointed);
  const marked = pointed == null ? rows.at(-1) : rows.reduce((a, b) => (distance(b) <= distance(a) ? b : a));
  const floor = HEIGHT - BOTTOM;

  const curves = chart.fields.map((field, at) => {
    const points = rows.map((row) => `${x(row.seconds).toFixed(1)},${y(row[field]).toFixed(1)}`).join(" ");
    const area = `${x(rows[0].seconds)},${floor} ${points} ${x(rows.at(-1).seconds)},${floor}`;
    return svg("g", { class: `series${at}` },
      !at && svg("polygon", { points: area }),
      svg("polyline", { points }),
      svg("circle", { cx: x(marked.seconds), cy: y(marked[field]), r: 3.5 }));
  });
  const picture = svg("svg", { width, height: HEIGHT, role: "img", "aria-label": chart.title },
    levels.map((level) => [
      svg("line", { x1: LEFT, x2: width - RIGHT, y1: y(level), y2: y(level) }),
      svg("text", { x: LEFT - 8, y: y(level) + 4, "text-anchor": "end" }, chart.show(level)),
    ]),
    multiples(timeStep, 0, Math.floor(end / timeStep)).map((seconds) =>
      svg("text", { x: x(seconds), y: HEIGHT - 4, "text-anchor": x(seconds) > width - 32 ? "end" : "middle" },
        format.duration(seconds))),
    curves);
  return [marked, picture];
}

// `pointed` is the pointer's distance from a chart's left edge, if it is over one.
export function charts(history, name, width, pointed) {
  return CHARTS.map((chart) => {
    const [main] = chart.fields;
    // Rows repeat an accuracy until the next is measured, and drawing the repeats would make stairs.
    const fresh = (row, at, all) => !chart.repeats || at === all.length - 1 || row[main] !== all[at - 1]?.[main];
    const rows = history.filter((row) => row[main] != null).filter(fresh);
    const [marked, picture] = rows.length ? plot(chart, rows, width, pointed) : [null, html("p", { class: "empty" }, chart.empty)];
    const readings = marked && chart.fields.map((field, at) =>
      html("b", { class: `series${at}` }, chart.show(marked[field]), chart.names && html("small", {}, ` ${chart.names[at]}`)));
    const when = marked && pointed != null ? `, at ${format.duration(marked.seconds)}` : "";
    return html("section", { class: "card chart" },
      html("h2", {}, chart.title, html("span", {}, `${format.shorten(name, 12)}${when}`)),
      html("p", { class: "readings" }, readings),
      html("div", { class: "plot" }, picture));
  });
}
