// Bar and line charts as SVG, from what builtin/charts.py has checked and arranged.

const plain = (name) => (name === null ? say("null") : String(name));
const spaced = (name) => plain(name).replaceAll("_", " ");
const range = (length) => Array.from({ length }, (_, index) => index);
const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const linear = (low, high, from, to) => (value) => from + (to - from) * (high > low ? (value - low) / (high - low) : 0.5);
const numbersIn = (series) => series.flatMap((each) => each.values).filter(isNumber);
const swatch = (series) => make("span", {}, make("i", { class: "swatch", style: series.style }), make("bdi", {}, series.name));
const text = (x, y, anchor, words, kind = "") => make("text", { x, y, "text-anchor": anchor, class: kind }, words);

function titleOf({ measure, series, by }) {
  const names = new Intl.ListFormat(document.documentElement.lang).format(series.map((each) => spaced(each.name)));
  const title = say("title", { values: measure ? spaced(measure) : names, label: spaced(by) });
  return title[0].toUpperCase() + title.slice(1);
}

// Text

const ruler = document.createElement("canvas").getContext("2d");
const widthOf = (words) => ruler.measureText(words).width;

function fitted(words, room) {
  if (widthOf(words) <= room) return words;
  const letters = [...words.slice(0, 300)];
  while (letters.length && widthOf(letters.join("") + "…") > room) letters.pop();
  return letters.join("").trimEnd() + "…";
}

// Axes. A tick is [its value, its text].

function roundStep(rough, isWhole) {
  const power = 10 ** Math.floor(Math.log10(rough));
  return Math.max([1, 2, 5, 10].find((each) => each * power >= rough) * power, isWhole ? 1 : 0);
}

function multiples(low, high, step) {
  const first = Math.ceil(low / step - 1e-9), last = Math.floor(high / step + 1e-9);
  return range(Math.min(last - first + 1, 50)).map((n) => Number(((first + n) * step).toPrecision(14)) || 0);
}

// Bars always start at zero. So does a line, unless that would flatten it.
function valueTicks(values, count, isBar) {
  let [low, high] = [least(values), most(values)];
  const spread = (high - low) / Math.max(high, -low); // Ticks could not tell apart values as close as 1e-12.
  if (isBar || !(spread > 1e-12 && spread <= 0.4)) [low, high] = [Math.min(low, 0), Math.max(high, 0)];
  if (high - low < 1e-300) [low, high] = [0, 1];
  const step = roundStep((high - low) / count, values.every(Number.isInteger));
  const ticks = multiples(Math.floor(low / step) * step, Math.ceil(high / step) * step, step);
  const size = Math.max(high, -low), notation = size >= 1e15 || size < 1e-5 ? "scientific" : step >= 5000 ? "compact" : "standard";
  const format = new Intl.NumberFormat(locale, { notation, maximumSignificantDigits: 14 });
  return ticks.map((tick) => [tick, tick ? format.format(tick) : "0"]);
}

const MINUTE = 60_000, DAY = 1440 * MINUTE;

// Times are the user's own already, so they are read and written as UTC, which never shifts them.
function timeTicks(low, high, count) {
  const rough = (high - low) / count, year = (time) => new Date(time).getUTCFullYear();
  const worded = (times, options) => {
    const format = new Intl.DateTimeFormat(locale, { timeZone: "UTC", ...options });
    return times.map((time) => [time, format.format(time)]);
  };
  const steps = [...[1, 5, 15, 30, 60, 180, 360, 720].map((n) => n * MINUTE), ...[1, 2, 7, 14].map((n) => n * DAY)];
  const step = steps.find((each) => each >= rough), day = { day: "numeric", month: "short" };
  if (step) {
    return multiples(low, high, step).flatMap((time) => worded([time], time % DAY ? { timeStyle: "short" } : day));
  }
  const months = [1, 2, 3, 6].find((n) => n * 31 * DAY >= rough) ?? 12 * roundStep(rough / 365 / DAY, true);
  const starts = multiples(12 * year(low), 12 * year(high) + 11, months).map((n) => new Date(0).setUTCFullYear(0, n));
  const within = starts.filter((time) => time >= low && time <= high);
  return worded(within, months < 12 ? { month: "short", year: "numeric" } : { year: "numeric" });
}

// Where the labels lie along an axis, if they are all times, all periods or all numbers.
function sequenceOf(labels) {
  const all = (pattern) => labels.every((label) => pattern.test(label));
  if (all(/^\d{4}[-/]\d\d[-/]\d\d([ T]\d\d(:\d\d(:\d\d(\.\d+)?)?)?)?$/)) {
    const inFull = (label) => label.replaceAll("/", "-").replace(" ", "T") + "0000-00-00T00:00".slice(label.length);
    const places = labels.map((label) => Date.parse(inFull(label) + "Z"));
    if (places.every(Number.isFinite)) return { places, isTime: true };
  }
  // 2026-03 may be a month or a week, so it keeps its own text.
  if (all(/^\d{4}-[QW]?\d\d?$/)) {
    const parts = labels.map((label) => label.split(/\D+/).map(Number)), last = most(parts.map(([, n]) => n));
    const perYear = all(/Q/) ? 4 : last > 12 || all(/W/) ? last + 1 : 12;
    return { places: parts.map(([year, n]) => year * perYear + n) };
  }
  if (all(/^\d\d:\d\d$/)) return { places: labels.map((label) => label.slice(0, 2) * 60 + Number(label.slice(3))) };
  if (all(/^-?\d{1,15}(\.\d+)?(e[-+]\d\d?)?$/)) return { places: labels.map(Number), isNumber: labels.every(isNumber) };
}

// As many of the ticks as have room, at even intervals.
function thinned(ticks, x, width) {
  const room = Math.min(most(ticks.map(([, words]) => widthOf(words))), 110) + 16, kept = [];
  const span = Math.abs(x(ticks.at(-1)[0]) - x(ticks[0][0])) || width;
  const every = Math.ceil((room * (ticks.length - 1)) / span) || 1;
  for (const [place, words] of ticks.filter((_, index) => index % every === 0)) {
    const shown = fitted(words, Math.max(110, span / ticks.length - 16)), half = widthOf(shown) / 2;
    const at = Math.min(Math.max(x(place), half), width - half);
    if (!kept.length || at - half > kept.at(-1).end + 6) kept.push({ at, shown, end: at + half });
  }
  return kept;
}

// Panels. Each gives its svg, where each label lies along it, and the mark of a chosen label.

function barPath(x, y, width, height, side) {
  const r = Math.min(3, width / 2, height / 2);
  const [a, b, c, d] = { top: [r, r, 0, 0], right: [0, r, r, 0], bottom: [0, 0, r, r], left: [r, 0, 0, r] }[side];
  return `M${x + a} ${y}H${x + width - b}q${b} 0 ${b} ${b}V${y + height - c}q0 ${c} ${-c} ${c}` +
    `H${x + d}q${-d} 0 ${-d} ${-d}V${y + a}q0 ${-a} ${a} ${-a}Z`;
}

// Lines, and upright bars.
function upright({ labels, sequence, isBar }, series, width, height, left) {
  const svg = make("svg", { width, height }), top = 10, bottom = height - 26;
  const ticks = valueTicks(numbersIn(series), height > 200 ? 6 : 3, isBar);
  const y = linear(ticks[0][0], ticks.at(-1)[0], bottom, top);
  for (const [tick, words] of ticks) {
    const rule = make("line", { x1: left, x2: width, y1: y(tick), y2: y(tick), class: tick ? "" : "zero" });
    svg.append(rule, text(left - 8, y(tick), "end", words));
  }

  // A day with no row leaves a gap between bars, unless gaps would be most of the chart.
  const slotsFor = (all) => (all.at(-1) - all[0]) / least(all.slice(1).map((place, i) => place - all[i])) + 1;
  const isToScale = sequence && (!isBar || slotsFor(sequence.places) < 3 * labels.length);
  const places = isToScale ? sequence.places : range(labels.length), [low, high] = [least(places), most(places)];
  const slot = (width - left) / (isBar ? slotsFor(places) : labels.length);
  const margin = isToScale && !isBar ? 12 : slot / 2, x = linear(low, high, left + margin, width - margin);
  let names = places.map((place, index) => [place, labels[index]]);
  if (isToScale && labels.length > 12 && high > low) {
    const count = (width - left) / 90;
    if (sequence.isTime && high - low > 10 * MINUTE) names = timeTicks(low, high, count);
    if (sequence.isNumber) {
      const step = roundStep((high - low) / count, places.every(Number.isInteger));
      names = multiples(low, high, step).map((place) => [place, String(place)]);
    }
  }
  for (const { at, shown } of names.length ? thinned(names, x, width) : []) svg.append(text(at, bottom + 16, "middle", shown));

  const cursor = make("g", { class: "cursor" }), centres = places.map(x);
  const thickness = Math.min((slot * 0.76) / series.length, 56), gap = thickness > 6 ? 1 : 0;
  series.forEach(({ values, style }, turn) => {
    const marks = svg.appendChild(make("g", { style }));
    const has = (index) => isNumber(values[index]);
    if (!isBar) {
      const d = values.map((value, i) => (has(i) ? `${has(i - 1) ? "L" : "M"}${centres[i].toFixed(1)} ${y(value).toFixed(1)}` : ""));
      marks.append(make("path", { class: slot < 3 ? "line dense" : "line", d: d.join("") }));
    }
    for (const i of range(values.length).filter(has)) {
      if (isBar) {
        const start = centres[i] + thickness * (turn - series.length / 2) + gap;
        const length = Math.max(Math.abs(y(values[i]) - y(0)), values[i] ? 1 : 0), isUp = values[i] > 0;
        const d = barPath(start, isUp ? y(0) - length : y(0), thickness - 2 * gap, length, isUp ? "top" : "bottom");
        marks.append(make("path", { class: "bar", d }));
      } else if (slot > 20 || !(has(i - 1) || has(i + 1))) {
        marks.append(make("circle", { cx: centres[i], cy: y(values[i]), r: 3 }));
      }
    }
  });
  svg.append(cursor);

  const mark = (i) => {
    if (isBar) return [make("rect", { class: "band", x: centres[i] - slot / 2, y: top, width: slot, height: bottom - top })];
    const dots = series.filter(({ values }) => isNumber(values[i]));
    return [
      make("line", { class: "zero", x1: centres[i], x2: centres[i], y1: top, y2: bottom }),
      ...dots.map(({ values, style }) => make("circle", { cx: centres[i], cy: y(values[i]), r: 5, style })),
    ];
  };
  return { svg, cursor, centres, mark };
}

// Bars on their sides, which leaves room for names. Where even that is tight, a name goes above its bar.
function sideways({ labels }, series, width) {
  const longest = most(labels.map(widthOf)), isAbove = longest > width * 0.36 && width < 520;
  const names = isAbove ? 0 : Math.min(longest, width * 0.36) + 12, thickness = series.length > 1 ? 15 : isAbove ? 16 : 20;
  const slot = series.length * thickness + (isAbove ? 28 : 10), bottom = slot * labels.length;
  const svg = make("svg", { width, height: bottom + 24 }), values = numbersIn(series);
  const room = (keeps) => 8 + most([0, ...series.flatMap((each) => each.values.map((n, i) => (keeps(n) ? widthOf(each.worded(i)) : 0)))]);
  const [low, high] = [Math.min(least(values), 0), Math.max(most(values), 0)];
  const from = names + (low < 0 ? room((n) => n < 0) : 4), to = width - room((n) => !(n < 0));
  const x = linear(low, low === high ? 1 : high, from, to);
  const ticks = valueTicks(values, Math.max((to - from) / 80, 3), true).filter(([tick]) => tick >= low && tick <= high);
  for (const [tick] of isAbove ? [] : ticks) {
    svg.append(make("line", { x1: x(tick), x2: x(tick), y1: 0, y2: bottom, class: tick ? "" : "zero" }));
  }
  for (const { at, shown } of thinned(ticks, x, width)) svg.append(text(at, bottom + 14, "middle", shown));

  labels.forEach((label, i) => {
    const name = fitted(label, isAbove ? width : names - 11), top = i * slot + (isAbove ? 22 : 5);
    if (isAbove && low < 0) svg.append(make("line", { x1: x(0), x2: x(0), y1: top - 2, y2: (i + 1) * slot - 4, class: "zero" }));
    svg.append(isAbove ? text(0, top - 10, "start", name, "label") : text(names - 10, (i + 0.5) * slot, "end", name, "label"));
    series.forEach(({ values: { [i]: value }, style, worded }, turn) => {
      const y = top + turn * thickness, length = Math.max(Math.abs(x(value) - x(0)), value ? 1 : 0), isLess = value < 0;
      const d = barPath(isLess ? x(0) - length : x(0), y + 1, length, thickness - 2, isLess ? "left" : "right");
      if (value !== null) svg.append(make("path", { class: "bar", d, style }));
      svg.append(text(x(value) + (isLess ? -6 : 6), y + thickness / 2, isLess ? "end" : "start", worded(i), "value"));
    });
  });
  const cursor = svg.appendChild(make("g")), centres = labels.map((_, i) => (i + 0.5) * slot);
  const mark = (i) => [make("rect", { class: "band", x: 0, y: i * slot, width, height: slot, rx: 4 })];
  return { svg, cursor, centres, mark, isSideways: true };
}

// The whole chart

// A line runs from its earliest label to its latest. Bars keep the query's order.
function arranged({ kind, labels: given, series, measure }) {
  const labels = exact(given), isBar = kind === "bar", sequence = sequenceOf(labels), order = range(labels.length);
  if (sequence && !isBar) order.sort((a, b) => sequence.places[a] - sequence.places[b]);
  const inOrder = (values) => order.map((index) => values[index]);
  const shared = measure && formatFor(measure, numbersIn(series));
  return {
    isBar,
    labels: inOrder(labels).map(plain),
    sequence: sequence && { ...sequence, places: inOrder(sequence.places) },
    series: series.map(({ name, values }, turn) => {
      const cells = inOrder(exact(values)), format = shared || formatFor(name, cells);
      return {
        name: measure ? plain(name) : spaced(name),
        values: cells.map((cell) => (cell === null ? null : Number(cell))),
        worded: (index) => format(cells[index]),
        style: `color: var(--series-${turn})`,
      };
    }),
    isOneMeasure: Boolean(measure),
  };
}

function panelsOf(chart, width) {
  const { series, sequence, isBar, labels } = chart;
  // Beside revenue, a count of orders would be too small to see. Then each has its own axis.
  const sizes = series.map((each) => most(numbersIn([each]).map(Math.abs))).filter((size) => size > 0);
  const isSplit = !chart.isOneMeasure && most(sizes) > 12 * least(sizes);
  const groups = isSplit ? series.map((each) => [each]) : [series], height = isSplit ? 170 : 280;
  const isRising = sequence?.places.every((place, i, all) => !i || place > all[i - 1]);
  const isUpright = !isBar || (isRising && labels.length * groups[0].length * 2 < width);
  const ticks = groups.flatMap((group) => valueTicks(numbersIn(group), isSplit ? 3 : 6, isBar));
  const left = most(ticks.map(([, words]) => widthOf(words))) + 10;
  const panels = groups.map((group) => (isUpright ? upright(chart, group, width, height, left) : sideways(chart, group, width)));
  $("legend").replaceChildren(...(isSplit || (series.length < 2 && !chart.isOneMeasure) ? [] : series.map(swatch)));
  $("plots").replaceChildren(...panels.flatMap(({ svg }, i) => (isSplit ? [make("h2", {}, swatch(series[i])), svg] : [svg])));
  return panels;
}

let resizes;

function plot(described) {
  const chart = arranged(described), plots = $("plots"), tip = $("tip");
  let panels = [], chosen = null, width = 0;

  function choose(index, panel = panels[0]) {
    chosen = index;
    for (const { cursor, mark } of panels) cursor.replaceChildren(...(index === null ? [] : mark(index)));
    if (index === null) return tip.replaceChildren();
    const lines = chart.series.map((each) => make("p", {}, swatch(each), make("b", {}, each.worded(index))));
    tip.replaceChildren(make("b", {}, make("bdi", {}, chart.labels[index])), ...lines);
    // Beside the mark, on the side that has more room.
    const [box, mark, size] = [$("chart"), panel.cursor.firstChild, tip].map((each) => each.getBoundingClientRect());
    const isEarly = panel.isSideways ? mark.bottom + size.height < box.bottom : mark.left < box.left + box.width / 2;
    const [left, top] = panel.isSideways
      ? [box.right, isEarly ? mark.bottom : mark.top - size.height]
      : [isEarly ? mark.right + 10 : mark.left - size.width - 10, mark.top];
    tip.style.left = `${Math.max(0, Math.min(left - box.left, box.width - size.width))}px`;
    tip.style.top = `${Math.max(-40, Math.min(top - box.top, box.height - size.height))}px`;
  }

  plots.onpointermove = plots.onpointerdown = ({ target, clientX, clientY }) => {
    const panel = panels.find(({ svg }) => svg.contains(target));
    if (!panel) return;
    const box = panel.svg.getBoundingClientRect(), at = panel.isSideways ? clientY - box.top : clientX - box.left;
    const distances = panel.centres.map((centre) => Math.abs(centre - at));
    choose(distances.indexOf(least(distances)), panel);
  };
  plots.onpointerleave = ({ pointerType }) => pointerType === "touch" || choose(null);
  plots.onblur = () => choose(null);
  plots.onkeydown = (event) => {
    const last = chart.labels.length - 1, next = Math.min((chosen ?? -1) + 1, last), back = Math.max(chosen - 1, 0);
    const index = { ArrowRight: next, ArrowDown: next, ArrowLeft: back, ArrowUp: back, Home: 0, End: last, Escape: null }[event.key];
    if (index === undefined) return;
    event.preventDefault();
    if (index !== null && panels[0].isSideways) plots.scrollTop = panels[0].centres[index] - plots.clientHeight / 2;
    choose(index);
  };

  function draw() {
    if (!plots.clientWidth || plots.clientWidth === width) return;
    ruler.font = `12px ${getComputedStyle(plots).fontFamily}`;
    panels = panelsOf(chart, (width = plots.clientWidth));
    choose(chosen);
  }

  draw();
  resizes?.disconnect();
  resizes = new ResizeObserver(() => requestAnimationFrame(draw));
  resizes.observe(plots);
}
