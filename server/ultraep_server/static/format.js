export const count = (value) => value.toLocaleString("en-US");
export const ratio = (value) => value.toFixed(3);
export const steps = (...ratios) => ratios.map(ratio).join(" → ");
export const counted = (value, one, many = `${one}s`) => `${count(value)} ${value === 1 ? one : many}`;
export const clock = (unixTime) => new Date(unixTime * 1000).toLocaleTimeString("en-GB");
export const moment = (unixTime) =>
  `${new Date(unixTime * 1000).toLocaleDateString("en-GB", { day: "numeric", month: "short" })} ${clock(unixTime)}`;
export const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;

/** For a POSIX shell. */
export const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'\\''`)}'`);

export function percent(part, whole, digits = 1) {
  const format = { minimumFractionDigits: digits, maximumFractionDigits: digits, signDisplay: "negative" };
  return (whole ? part / whole : 0).toLocaleString("en-US", { style: "percent", ...format });
}

export function overMean(values) {
  const average = mean(values);
  return values.map((value) => (average ? value / average : 1));
}

export function bytes(value) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), units.length - 1);
  return `${(value / 1024 ** power).toFixed(power ? 1 : 0)} ${units[power]}`;
}

export function duration(seconds) {
  const units = [["h", 3600], ["min", 60], ["s", 1], ["ms", 1e-3]];
  const [unit, size] = units.find(([, size]) => Math.abs(seconds) >= size) ?? units.at(-1);
  return `${(seconds / size).toFixed(1)} ${unit}`;
}
