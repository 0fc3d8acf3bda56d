// Numbers as the charts show them, and where their axes get ticks.
"use strict";

const DURATION_UNITS = [
  ["d", 86400],
  ["h", 3600],
  ["min", 60],
  ["s", 1],
];
const DURATION_STEPS = [
  1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200,
];

function formatNumber(value, digits = 5) {
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-4 || size >= 1e9)) {
    return Number(value.toPrecision(digits)).toExponential();
  }
  return value.toLocaleString(
    "en",
    size >= 10 ** digits ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: digits },
  );
}

/** In its largest units, such as "2 h 14 min". Any unit below `resolution` is left out. */
function formatDuration(seconds, resolution = 1) {
  if (Math.abs(seconds) < 60 || resolution < 1) return `${formatNumber(seconds, 6)} s`;
  let rest = Math.round(seconds);
  const parts = [];
  for (const [name, size] of DURATION_UNITS) {
    if (rest >= size) parts.push(`${Math.floor(rest / size)} ${name}`);
    rest %= size;
  }
  return parts.join(" ");
}

/** The least of 1, 2 or 5 times a power of ten that is no less than `least`. */
function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return [1, 2, 5, 10].map((factor) => factor * power).find((step) => step >= least);
}

function durationStep(least) {
  if (least < 1) return roundStep(least);
  return DURATION_STEPS.find((step) => step >= least) ?? roundStep(least / 86400) * 86400;
}

function multiples(step, low, high) {
  const first = Math.ceil(low / step);
  const count = Math.min(100, Math.floor(high / step) - first + 1);
  return Array.from({ length: count || 0 }, (_, number) => (first + number) * step);
}

/** Round values for a log axis. Its ends, and the result, are powers of ten. */
function logTicks(low, high) {
  const decades = high - low;
  if (decades > 2.5) return multiples(Math.ceil(decades / 6), low, high);
  if (decades < 1) {
    return multiples(roundStep((10 ** high - 10 ** low) / 5), 10 ** low, 10 ** high).map(
      Math.log10,
    );
  }
  const powers = multiples(1, low - 1, high);
  const ticks = powers.flatMap((power) => [1, 2, 5].map((factor) => power + Math.log10(factor)));
  return ticks.filter((tick) => low <= tick && tick <= high);
}
