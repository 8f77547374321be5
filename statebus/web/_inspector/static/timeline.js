// The slider over the log, on a chart of the transcript's tokens at each seq.

import { byId, fill, redraw, setText } from "./dom.js";
import { openFork } from "./fork.js";
import { count, number } from "./format.js";

const ROLES = ["user", "assistant", "system"];
const [WIDTH, HEIGHT] = [1000, 100];
const [slider, field, chart] = ["slider", "seq", "chart"].map(byId);

let inspection = null;

export function drawTimeline(current) {
  inspection = current;
  const { head, position, isLive } = inspection;
  slider.max = field.max = head;
  slider.value = position;
  slider.setAttribute("aria-valuetext", `seq ${position} of ${head}`);
  if (document.activeElement !== field) field.value = position;
  setText(byId("head"), `of ${number(head)}`);
  byId("live").setAttribute("aria-pressed", isLive);
  byId("fork").disabled = !position || inspection.unreadable || inspection.branch !== null;
  redraw(chart, [inspection.chart, head, position], () =>
    drawChart(inspection.chart.points, head, position),
  );
}

function drawChart(points, head, position) {
  const below = ([, ...tokens], layers) => tokens.slice(0, layers).reduce((sum, n) => sum + n, 0);
  const peak = Math.max(0, ...points.map((point) => below(point, ROLES.length)));
  const x = (seq) => (Math.min(seq / (head || 1), 1) * WIDTH).toFixed(1);
  const y = (tokens) => (HEIGHT - (tokens / (peak || 1)) * HEIGHT).toFixed(1);
  // Each area reaches down to the axis, so the tallest is drawn first.
  const areas = ROLES.map((role, layer) => {
    const steps = points.map((point) => `H${x(point[0])}V${y(below(point, layer + 1))}`);
    return shape("path", {
      "data-series": role,
      d: `M0 ${HEIGHT}${steps.join("")}H${WIDTH}V${HEIGHT}Z`,
    });
  }).reverse();
  fill(chart, areas, shape("rect", { x: x(position), width: WIDTH, height: HEIGHT }));
  chart.setAttribute("aria-label", `Tokens over the log, at most ${number(peak)}`);
  setText(byId("scale"), peak ? count(peak, "token") : "");
}

function shape(tag, attributes) {
  const element = document.createElementNS(chart.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

slider.addEventListener("input", () => inspection.seek(slider.valueAsNumber));
field.addEventListener("change", () => field.value && inspection.seek(field.valueAsNumber));
byId("live").addEventListener("click", () => inspection.goTo(null));
byId("fork").addEventListener("click", () => openFork(inspection.id, inspection.position));
