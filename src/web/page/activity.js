// The charts of what one agent has done in the last day.

import { barChart } from "./chart.js";
import { fill, h, movedIndex, paint, table } from "./dom.js";
import { cost, duration, time } from "./format.js";

const NOTHING = { tasks: 0, failures: 0, p50_ms: null, p95_ms: null, cost: null };
const NO_VALUE = "–";

function failures({ tasks, failures }) {
  if (failures === 0) return "0";
  const share = (failures / tasks).toLocaleString([], { style: "percent", maximumSignificantDigits: 2 });
  return `${failures.toLocaleString()} (${share})`;
}

const latency = ({ p50_ms, p95_ms }) => (p50_ms === null ? NO_VALUE : `${duration(p50_ms)} / ${duration(p95_ms)}`);

const CHARTS = [
  { kind: "tasks", title: "Runs", series: ["tasks"], describe: ({ tasks }) => tasks.toLocaleString() },
  { kind: "failures", title: "Failures", series: ["failures"], describe: failures },
  { kind: "latency", title: "Latency p50 / p95", series: ["p95_ms", "p50_ms"], describe: latency },
  { kind: "cost", title: "Cost", series: ["cost"], describe: (figures) => cost(figures) ?? NO_VALUE },
];

/** Every period of the day, also those that the server leaves out because nothing happened in them. */
function allPeriods(day, agent) {
  const figures = new Map(agent.periods.map((period) => [Date.parse(period.start), period.figures]));
  const periods = [];
  for (let start = Date.parse(day.from); start <= Date.parse(day.until); start += day.period_ms) {
    const end = start + day.period_ms;
    const isCovered = start >= Date.parse(day.covered_from)
      && Math.min(end, Date.parse(day.until)) <= Date.parse(day.covered_until);
    periods.push({ start, end, isCovered, figures: figures.get(start) ?? NOTHING });
  }
  return periods;
}

function periodName({ start, end, isCovered }) {
  const format = new Intl.DateTimeFormat([], { weekday: "short", hour: "numeric", minute: "2-digit" });
  return `${format.formatRange(start, end)}${isCovered ? "" : ", not fully read yet"}`;
}

function periodTable(periods) {
  const columns = ["Half hour", ...CHARTS.map(({ title }) => ({ title, kind: "number" }))];
  const row = (period) => [periodName(period), ...CHARTS.map(({ describe }) => describe(period.figures))];
  const busy = periods.filter(({ figures }) => figures !== NOTHING);
  return table(columns, busy.toReversed().map(row), { stacked: true, label: "Figures by half hour" });
}

/** Says how much of the day the figures cover, unless that is all of it. */
export function coverage(day) {
  return !day.complete && h("p.notice",
    `Reading the results of the last day: ${Math.floor(day.progress * 100)}%. So far the figures cover `,
    time(day.covered_from), " to ", time(day.covered_until), ".");
}

/**
 * The four charts share one cursor, which follows the pointer or the arrow keys. Their headings show the figures of
 * the period under it, and otherwise the totals.
 */
export function activityCharts(name) {
  let periods = [];
  let total = NOTHING;
  let chosen = null;
  const caption = h("span");
  const spoken = h("span.unseen", { "aria-live": "polite" });
  const rows = h("div.unfolded");
  const fold = h("details", { ontoggle: () => paintTable() }, h("summary", "As a table"), rows);
  const paintTable = () => fold.open && paint(rows, periods, periodTable);

  const choose = (index) => {
    chosen = index;
    const period = periods[index];
    for (const chart of charts) {
      chart.value.textContent = chart.describe(period?.figures ?? total);
      chart.drawn?.mark(index);
    }
    const whole = periods.every(({ isCovered }) => isCovered) ? "Last 24 hours" : "Last 24 hours, as far as read";
    caption.textContent = period ? periodName(period) : whole;
  };
  const chooseByKey = (index) => {
    choose(index);
    const values = charts.map(({ title, value }) => `${title} ${value.textContent}`);
    spoken.textContent = `${caption.textContent}: ${values.join(", ")}`;
  };
  const onpointermove = ({ clientX, currentTarget }) => {
    const { left, width } = currentTarget.getBoundingClientRect();
    choose(Math.max(0, Math.min(periods.length - 1, Math.floor(((clientX - left) / width) * periods.length))));
  };
  // A finger leaves as soon as it is lifted, and its period should stay to be read.
  const onpointerleave = ({ pointerType }) => pointerType === "touch" || choose(null);
  const onkeydown = (event) => {
    const index = movedIndex(event.key, chosen ?? periods.length - 1, periods.length);
    if (event.key === "Escape") choose(null);
    if (index === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    chooseByKey(index);
  };

  const charts = CHARTS.map((chart) => ({
    ...chart,
    value: h("strong"),
    plot: h("div.plot", { onpointermove, onpointerdown: onpointermove, onpointerleave }),
    drawn: null,
  }));
  const figure = ({ kind, title, value, plot }) =>
    h(`figure.chart.${kind}`,
      h("figcaption", h("span", title), value),
      plot,
      h("div.axis", { "aria-hidden": "true" }, h("span", "24 h ago"), h("span", "now")));
  const group = h("div.charts", {
    role: "group",
    tabindex: 0,
    "aria-label": `The last day of ${name}. The arrow keys move through it.`,
    onkeydown,
    onfocus: () => chosen === null && chooseByKey(periods.length - 1),
    onblur: () => choose(null),
  }, charts.map(figure));
  const subject = name === "leader" && "The teams' calls to models · ";
  const drawing = h("div.activity", { hidden: true }, h("h3", subject, caption), group, spoken, fold);
  const idle = h("p.muted");

  /** `day` is the server's answer for all agents. */
  const update = (day) => {
    const agent = day.agents.find((agent) => agent.name === name);
    drawing.hidden = !agent;
    fill(idle, !agent && day.complete && name !== "leader" && "It has not run in the last day.");
    if (!agent) return;
    periods = allPeriods(day, agent);
    total = agent.total;
    const unknown = periods.map(({ isCovered }) => !isCovered);
    for (const chart of charts) {
      const series = chart.series.map((key) => periods.map(({ figures }) => figures[key]));
      const label = `${chart.title} in the last day: ${chart.describe(total)}`;
      paint(chart.plot, { series, unknown, label }, (data) => {
        chart.drawn = barChart(data);
        return chart.drawn.node;
      });
    }
    choose(chosen);
    paintTable();
  };
  return { nodes: [drawing, idle], update };
}
