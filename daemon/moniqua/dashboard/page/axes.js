// Where a chart's grid lines go. Each axis has its `levels`, and gives a value's `height` from 0 to 1.

const TIME_STEPS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400];
const MOST_LEVELS = 6;
const DECADES = 6; // A logarithmic axis spans no more, and whatever is below lies on its floor.

// The least of 1, 2 or 5 times a power of ten that reaches `least`.
function round(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= least * 0.999999);
}

function multiples(step, from, to) {
  return Array.from({ length: Math.max(to - from + 1, 0) }, (_, at) => (from + at) * step);
}

// An axis that `floats` need not start at zero.
export function linear(values, floats) {
  const high = Math.max(...values);
  const low = Math.min(...values, floats ? Math.max(high - 0.02, 0) : 0);
  const step = round((high - low || 1) / 4);
  const first = Math.floor(low / step);
  const levels = multiples(step, first, Math.max(Math.ceil(high / step - 1e-9), first + 1));
  return { levels, height: (value) => (value - levels[0]) / (levels.at(-1) - levels[0]) };
}

// Values with too narrow a range to need it, or with a negative one, get a linear axis.
export function logarithmic(values) {
  const high = Math.max(...values);
  const low = Math.max(Math.min(...values.filter((value) => value > 0)), high / 10 ** DECADES);
  if (!(high > 3 * low) || values.some((value) => value < 0)) return linear(values);
  const [from, to] = [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))];
  const ladders = [[[1, 2, 5], 1], [[1, 3], 1], [[1], 1], [[1], 2]].map(([factors, stride]) => {
    const rungs = multiples(stride, Math.floor(from / stride), Math.ceil(to / stride))
      .flatMap((power) => factors.map((factor) => Number(`${factor}e${power}`)));
    return rungs.filter((_, at) => !(rungs[at + 1] <= low || rungs[at - 1] >= high));
  });
  const levels = ladders.find((rungs) => rungs.length <= MOST_LEVELS);
  const height = (value) => Math.log(Math.max(value / levels[0], 1)) / Math.log(levels.at(-1) / levels[0]);
  return { levels, height, logarithmic: true };
}

// At most `most` round times, from 0 to `end` seconds.
export function times(end, most) {
  const least = end / Math.max(most, 1);
  const step = TIME_STEPS.find((seconds) => seconds >= least) ?? 86400 * round(least / 86400);
  return multiples(step, 0, Math.floor(end / step));
}
