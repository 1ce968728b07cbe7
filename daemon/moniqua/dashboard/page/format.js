// Figures as people read them. One that is not known is a dash.

const known = (format) => (value) => (value == null ? "–" : format(value));
const digits = (value) => String(Number(value.toPrecision(3)));

export const count = known((value) => value.toLocaleString("en"));
export const figure = known((value) => (value && Math.abs(value) < 0.001 ? value.toExponential(1) : digits(value)));
export const percent = known((value) => `${Number((100 * value).toFixed(1))}%`);
export const share = known((value) => (value < 0.01 ? `${Number((100 * value).toPrecision(2))}%` : percent(value)));
export const speed = known((value) => `${value < 100 ? digits(value) : count(Math.round(value))}/s`);

function scaled(value, units) {
  const power = Math.min(Math.floor(Math.log10(Math.max(Number(digits(value)), 1)) / 3), units.length - 1);
  return `${digits(value / 1000 ** power)} ${units[power]}`;
}

export const bytes = known((value) => scaled(value, ["B", "kB", "MB", "GB", "TB"]));
export const rate = known((value) => scaled(8 * value, ["bit/s", "kbit/s", "Mbit/s", "Gbit/s"]));

const UNITS = [["d", 86400], ["h", 3600], ["min", 60], ["s", 1]];

// In the two largest units.
export const duration = known((value) => {
  const seconds = Math.round(value);
  const at = UNITS.findIndex(([, size]) => seconds >= size);
  if (at < 0) return "0 s";
  const [[unit, size], [smaller, part] = []] = UNITS.slice(at);
  const rest = Math.floor((seconds % size) / part);
  return `${Math.floor(seconds / size)} ${unit}${rest ? ` ${rest} ${smaller}` : ""}`;
});

// The time of day, and the date too unless that is today.
export function moment(unix) {
  const then = new Date(1000 * unix);
  const day = then.toDateString() === new Date().toDateString() ? {} : { month: "short", day: "numeric" };
  return then.toLocaleString("en-GB", { ...day, hour: "2-digit", minute: "2-digit" });
}

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

// The longest of a node's labels that fits. They differ wherever the names do.
export const label = (node, letters) => node.labels[Object.keys(node.labels).findLast((width) => width <= letters)];
