// Asks for the fleet while the page is in view, and draws it.

import { charts } from "./charts.js";
import { fill, html } from "./dom.js";
import { duration, shorten } from "./format.js";
import { graph } from "./graph.js";
import * as panels from "./panels.js";

const FORMAT = 1;
const [PAUSE_MS, PATIENCE_MS] = [1000, 30000];
const part = (id) => document.getElementById(id);

let fleet = null; // the last that was seen
let nodes = [];
const view = { pinned: null, hovered: null, order: null, pointed: null };

// Adds what the page derives to each status, and gives nodes that did not answer the same shape.
function take(next) {
  const before = new Map(nodes.map((node) => [node.id, node]));
  const seconds = fleet && next.taken - fleet.taken;
  const answered = next.nodes.map((node) => {
    const sent = node.bytes_sent - before.get(node.id)?.bytes_sent;
    const gaps = node.peers.map((peer) => peer.gap).filter((gap) => gap != null);
    return {
      ...node,
      rate: sent >= 0 && seconds > 0 ? sent / seconds : null,
      gap: gaps.length ? Math.max(...gaps) : null,
      links: node.peers.filter((peer) => peer.alive).length,
      amiss: node.state === "failed" || node.warnings.length > 0,
    };
  });
  const absent = next.absent.map(({ id, name, address, alive }) =>
    ({ id, name, address, state: alive ? "silent" : "down", peers: [], warnings: [], absent: true, amiss: true }));
  // A node that goes down keeps its place on the circle.
  const others = [...answered.slice(1), ...absent].sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }) || a.id.localeCompare(b.id));
  [fleet, nodes] = [next, [answered[0], ...others]];
}

function drawGraph() {
  const chosen = nodes.find((node) => node.id === (view.hovered ?? view.pinned));
  fill(part("graph"), graph(nodes, part("graph").clientWidth, chosen?.id));
  fill(part("chosen"), panels.chosen(chosen));
}

function drawCharts() {
  const width = () => part("charts").querySelector(".plot")?.clientWidth;
  // The first pass makes the cards, whose width the curves then take.
  for (const _ of width() ? [1] : [1, 2]) fill(part("charts"), charts(fleet.history, nodes[0].name, width() ?? 300, view.pointed));
}

function draw() {
  if (!fleet) return;
  document.querySelector("main").hidden = false;
  fill(part("progress"), panels.progress(nodes[0]));
  fill(part("totals"), panels.totals(nodes));
  part("warnings").hidden = !fleet.warnings.length;
  fill(part("warnings"), panels.warnings(fleet.warnings));
  fill(part("legend"), panels.legend(nodes));
  fill(part("nodes"), panels.table(nodes, view.pinned, view.order));
  drawGraph();
  drawCharts();
}

// Returns what is wrong, as a headline and what to do.
async function refresh() {
  let feed;
  try {
    feed = await (await fetch("fleet.json", { signal: AbortSignal.timeout(PATIENCE_MS) })).json();
  } catch {
    return ["The dashboard has stopped.", "Run `moniqua dashboard` again."];
  }
  if (feed.format !== FORMAT) return ["Moniqua has been upgraded.", "Reload this page."];
  if (feed.fleet && feed.fleet.taken !== fleet?.taken) {
    take(feed.fleet);
    draw();
  }
  if (feed.error) return ["The daemon has gone away.", feed.error];
  fill(part("source"), "The fleet as ", html("b", {}, shorten(nodes[0].name, 30)), ` sees it, every ${duration(feed.every)}`);
}

async function keepFresh() {
  try {
    // Each poll costs the fleet's links some bytes, so a hidden tab does not poll.
    if (document.hidden) return;
    const trouble = await refresh();
    document.body.classList.toggle("stale", Boolean(trouble));
    document.title = trouble ? "No contact · Moniqua" : `${nodes[0].state} · Moniqua`;
    part("trouble").hidden = !trouble;
    if (!trouble) return;
    fill(part("trouble"), html("b", {}, trouble[0]), " ", panels.withCode(trouble[1]));
    fill(part("source"), fleet ? "The last that was seen. Trying again…" : "Trying again…");
  } finally {
    setTimeout(keepFresh, PAUSE_MS);
  }
}

const nodeAt = (event) => event.target.closest("[data-id]")?.dataset.id ?? null;

function change(name, value, redraw) {
  if (view[name] === value) return;
  view[name] = value;
  redraw();
}

for (const id of ["graph", "nodes"]) {
  part(id).addEventListener("click", (event) => {
    const order = event.target.dataset.order;
    const [name, value] = order ? ["order", order] : ["pinned", nodeAt(event)];
    change(name, view[name] === value ? null : value, draw);
  });
}
part("graph").addEventListener("pointermove", (event) => change("hovered", nodeAt(event), drawGraph));
part("graph").addEventListener("pointerleave", () => change("hovered", null, drawGraph));
part("charts").addEventListener("pointermove", (event) => {
  const plot = event.target.closest(".plot");
  change("pointed", plot && event.clientX - plot.getBoundingClientRect().left, drawCharts);
});
part("charts").addEventListener("pointerleave", () => change("pointed", null, drawCharts));
addEventListener("resize", draw);
keepFresh();
