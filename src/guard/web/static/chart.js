// Draws one chart of chart_json.py with uPlot, and lets the mouse and the keyboard explore it.
"use strict";

const CHART_HEIGHT = 220;
const MAX_TOOLTIP_ROWS = 12;
// For a dense screen, uPlot can scale only a whole number of pixels.
const AXIS_FONT = "12px system-ui, sans-serif";
const DIGIT_PIXELS = 7;
const SMOOTHED_SHARE = 0.02; // of a line's points, on each side
const MARK_COLOURS = { pause: "#e3a00838", gap: "#7d859030", saved: "#2f9e6b", torn: "#e5484d" };

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function themeColour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
}

class Chart {
  /** `onZoom` is given the axis, and the range to show or null for all of it. */
  constructor(title, onZoom) {
    this.onZoom = onZoom;
    this.caption = element("span");
    this.area = element("div", { className: "plot", tabIndex: 0, role: "application" });
    this.area.ariaLabel = `${title}. Arrows move along it, plus and minus zoom, and 0 shows all.`;
    this.tooltip = element("div", { className: "tooltip", role: "status" });
    this.notes = element("p", { className: "note" });
    const zoomButtons = [
      ["−", "out", 2],
      ["+", "in", 0.5],
    ].map(([sign, way, factor]) =>
      element(
        "button",
        { ariaLabel: `Zoom ${way}`, tabIndex: -1, onclick: () => this.zoomBy(factor) },
        sign,
      ),
    );
    const caption = element("figcaption", {}, this.caption, ...zoomButtons);
    this.figure = element("figure", {}, caption, this.area, this.tooltip, this.notes);
    this.area.onkeydown = (event) => this.onKey(event);
    this.area.onclick = () => (this.tapped = this.plot.posToVal(this.plot.cursor.left, "x"));
    this.area.onblur = () => this.plot.setCursor({ left: -10, top: -10 });
    new ResizeObserver(() => this.plot?.setSize(this.size())).observe(this.area);
  }

  /** A reading is never smoothed, or on a log scale. */
  show(data, { range, isLog, isSmooth }) {
    Object.assign(this, { data, range, isLog: isLog && !data.unit });
    const highest = Math.max(data.limit ?? 0, ...(data.lines[0].high ?? data.lines[0].values));
    const bytes = highest >= 2 ** 30 ? ["GiB", 2 ** 30] : ["MiB", 2 ** 20];
    [this.unitName, this.unitSize] = data.unit === "bytes" ? bytes : [data.unit, 1];
    this.caption.textContent = this.unitName ? `${data.title}, ${this.unitName}` : data.title;
    const lacksLog =
      this.isLog && data.lines.some((line) => line.values.some((v) => v !== null && v <= 0));
    const logNote = lacksLog ? ["A log scale leaves out values that are not above zero."] : [];
    this.notes.textContent = [...data.notes, ...logNote].join(" ");

    const columns = data.lines.flatMap((line) => {
      const smooths = isSmooth && !data.unit;
      const raw = smooths && !line.counts ? line.values : null; // they stay, faintly
      const parts = [
        line.high ?? raw,
        line.low ?? raw,
        smooths ? smoothed(line.values) : line.values,
      ];
      return parts.map((values) => this.column(line, values));
    });
    const look = JSON.stringify([
      themeColour("ink"),
      data.axis,
      data.lines.map((line) => [line.colour, line.kind]),
    ]);
    if (look === this.look) {
      this.plot.setData([data.x, ...columns]);
    } else {
      this.plot?.destroy();
      this.plot = new uPlot(this.options(), [data.x, ...columns], this.area);
      this.look = look;
      this.followTouches(this.plot);
    }
  }

  size() {
    return { width: this.area.clientWidth, height: CHART_HEIGHT };
  }

  /** uPlot draws over `undefined`, and breaks a line at `null`. */
  column(line, values) {
    const column = this.data.x.map((_, index) => values?.[index] ?? undefined);
    const scaled = column.map((value) => (value === undefined ? value : this.scaled(value)));
    for (const index of line.gaps) scaled[index] = null;
    return scaled;
  }

  /** uPlot's own log axis is not used, since it cannot take values that are not above zero. */
  scaled(value) {
    if (this.isLog) return value > 0 ? Math.log10(value) : null;
    return value / this.unitSize;
  }

  options() {
    const axis = {
      stroke: themeColour("soft"),
      font: AXIS_FONT,
      ticks: { show: false },
      incrs: [5], // uPlot draws no axis unless it finds a spacing, which `splits` then ignore
      space: 0,
      grid: { stroke: themeColour("rule"), width: 1 },
    };
    return {
      ...this.size(),
      padding: [10, 16, 0, 0],
      legend: { show: false },
      scales: {
        x: { time: false, range: () => this.xRange() },
        y: { range: (_, low, high) => this.yRange(low, high) },
      },
      axes: [
        {
          ...axis,
          size: 28,
          splits: () => this.xTicks(),
          values: (_, ticks) => this.xLabels(ticks),
        },
        {
          ...axis,
          size: 56,
          splits: () => this.yTicks(),
          values: (_, ticks) => this.yLabels(ticks),
        },
      ],
      series: [{}, ...this.data.lines.flatMap(seriesOf)],
      bands: this.data.lines.map((line, number) => ({
        series: [3 * number + 1, 3 * number + 2],
        fill: `${line.colour}26`,
      })),
      cursor: {
        y: false,
        points: { show: false },
        drag: { x: true, y: false, setScale: false },
        bind: { dblclick: () => () => this.onZoom(this.data.axis, null) },
      },
      hooks: {
        draw: [(plot) => this.drawMarks(plot)],
        setCursor: [(plot) => this.showValues(plot)],
        setSelect: [(plot) => this.zoomToSelection(plot)],
      },
    };
  }

  xRange() {
    const { x, marks } = this.data;
    const [first, last] = [
      x[0],
      Math.max(x.at(-1), ...marks.map((mark) => (this.data.axis === "time" ? mark[2] : x[0]))),
    ];
    return (this.xEnds = this.range ?? (first < last ? [first, last] : [first - 1, first + 1]));
  }

  yRange(lowest, highest) {
    const limit = this.data.limit && this.scaled(this.data.limit);
    const startsAtZero = this.data.unit && this.data.unit !== "°C";
    const [low, high] = [
      startsAtZero ? 0 : (lowest ?? 0),
      Math.max(highest ?? 1, limit ?? -Infinity),
    ];
    const room = Math.max((high - low) * 0.08, Math.abs(high) * 1e-5) || 1;
    const margin = high > low ? room : Math.abs(high) * 0.1 || 1;
    return (this.yEnds = [startsAtZero ? 0 : low - margin, high + margin]);
  }

  /** As many as their labels leave room for. */
  xTicks() {
    const [low, high] = this.xEnds;
    const perPixel = (high - low) / Math.max(170, this.area.clientWidth - 70);
    const stepFor =
      this.data.axis === "time" ? durationStep : (least) => roundStep(Math.max(1, least));
    for (let step = stepFor(36 * perPixel); ; step = stepFor(step * 1.1)) {
      const ticks = multiples(step, low, high);
      const longest = Math.max(0, ...this.xLabels(ticks).map((label) => label.length));
      if (ticks.length < 2 || step / perPixel >= (longest + 1) * DIGIT_PIXELS) return ticks;
    }
  }

  xLabels(ticks) {
    if (this.data.axis === "time")
      return ticks.map((tick) => formatDuration(tick, ticks[1] - ticks[0]));
    const notation = ticks.every((tick) => tick % 1000 === 0) ? "compact" : "standard";
    return ticks.map((tick) =>
      tick.toLocaleString("en", { notation, maximumSignificantDigits: 15 }),
    );
  }

  yTicks() {
    const [low, high] = this.yEnds;
    return this.isLog ? logTicks(low, high) : multiples(roundStep((high - low) / 6), low, high);
  }

  yLabels(ticks) {
    return ticks.map((tick) => formatNumber(this.isLog ? 10 ** tick : tick, 7));
  }

  drawMarks(plot) {
    const { ctx, bbox } = plot;
    const pixel = devicePixelRatio;
    ctx.save();
    ctx.beginPath();
    ctx.rect(bbox.left - 5 * pixel, 0, bbox.width + 10 * pixel, bbox.top + bbox.height);
    ctx.clip();
    Object.assign(ctx, {
      font: `${10 * pixel}px sans-serif`,
      textAlign: "center",
      textBaseline: "middle",
      lineWidth: pixel,
    });
    const dashed = (colour, dashes, from, to) => {
      ctx.strokeStyle = colour;
      ctx.setLineDash(dashes.map((length) => length * pixel));
      ctx.stroke(new Path2D(`M ${from} L ${to}`));
    };
    for (const [kind, ...ends] of this.data.marks) {
      const [start, end] = ends.map((x) => plot.valToPos(x, "x", true));
      ctx.fillStyle = MARK_COLOURS[kind];
      if (kind === "attempt")
        dashed(themeColour("soft"), [2, 3], [start, bbox.top], [start, bbox.top + bbox.height]);
      else if (kind === "pause" || kind === "gap")
        ctx.fillRect(start, bbox.top, Math.max(end - start, 3 * pixel), bbox.height);
      else ctx.fillText(kind === "saved" ? "▼" : "✕", start, bbox.top - 2 * pixel);
    }
    if (this.data.limit) {
      const y = plot.valToPos(this.scaled(this.data.limit), "y", true);
      dashed(MARK_COLOURS.torn, [5, 4], [bbox.left, y], [bbox.left + bbox.width, y]);
    }
    ctx.restore();
  }

  showValues(plot) {
    const { idx: index, left } = plot.cursor;
    if (index === null || index === undefined || left < 0) return this.tooltip.replaceChildren();
    const found = this.data.lines
      .map((line) => [line, this.nearest(line, index)])
      .filter(([, at]) => at !== null);
    found.sort(
      ([one, a], [other, b]) => (other.values[b] ?? -Infinity) - (one.values[a] ?? -Infinity),
    );
    const rows = found
      .slice(0, MAX_TOOLTIP_ROWS)
      .map(([line, at]) => this.tooltipRow(line, at, at === index));
    const more = found.length > rows.length ? [`and ${found.length - rows.length} more`] : [];
    this.tooltip.replaceChildren(element("b", {}, this.place(index)), ...rows, ...more);
    const lacksRoom =
      this.area.getBoundingClientRect().bottom + this.tooltip.offsetHeight > innerHeight;
    this.tooltip.classList.toggle("above", lacksRoom);
    const centred = plot.over.offsetLeft + left - this.tooltip.offsetWidth / 2;
    const rightmost = this.area.clientWidth - this.tooltip.offsetWidth;
    this.tooltip.style.translate = `${Math.max(0, Math.min(centred, rightmost))}px`;
  }

  /** The index of the line's nearest point, or null if the line does not reach this far. */
  nearest(line, index) {
    const isPoint = (value, at) => value !== null || line.gaps.includes(at);
    const before = line.values.findLastIndex((value, at) => at <= index && isPoint(value, at));
    const after = line.values.findIndex((value, at) => at >= index && isPoint(value, at));
    if (before < 0 || after < 0) return null;
    const { x } = this.data;
    return x[index] - x[before] <= x[after] - x[index] ? before : after;
  }

  /** The step or time, or the stretch of them that a thinned point stands for. */
  place(index) {
    const { axis, width, x } = this.data;
    const first = width ? Math.floor(x[index] / width) * width : x[index];
    if (axis === "time") {
      const end = width > 1 ? ` to ${formatDuration(first + width)}` : "";
      return formatDuration(Math.round(first * 10) / 10) + end;
    }
    const steps = [first, first + width - 1].map((step) => formatNumber(step, 15));
    return width > 1 ? `steps ${steps.join(" to ")}` : `step ${steps[0]}`;
  }

  tooltipRow(line, index, isHere) {
    const text = (value, digits) => formatNumber(value / this.unitSize, digits);
    const [value, low, high] = [line.values[index], line.low?.[index], line.high?.[index]];
    const remarks = [];
    if (high > low)
      remarks.push(
        line.counts ? `± ${text(high - value, 2)}` : `mean of ${text(low, 4)} to ${text(high, 4)}`,
      );
    if (line.counts) remarks.push(`n=${line.counts[index]}`);
    if (!isHere) remarks.push(`at ${this.place(index)}`);
    const dot = element("i", { className: "dot" });
    dot.style.background = line.colour;
    const label = element("span", { className: "label" }, line.label);
    const figure = element("b", {}, value === null ? "no number" : text(value));
    return element(
      "div",
      {},
      dot,
      label,
      figure,
      element("span", { className: "dim" }, remarks.join(", ")),
    );
  }

  /** uPlot knows only the mouse. A finger that moves sideways selects, as a drag does. */
  followTouches(plot) {
    const leftOf = (event) => event.touches[0].clientX - plot.over.getBoundingClientRect().left;
    let start;
    plot.over.addEventListener("touchstart", (event) => (start = leftOf(event)), { passive: true });
    plot.over.addEventListener("pointercancel", () => (start = undefined)); // the page scrolls
    plot.over.addEventListener(
      "touchmove",
      (event) => {
        if (start === undefined) return;
        const [left, width] = [Math.min(start, leftOf(event)), Math.abs(start - leftOf(event))];
        plot.setSelect({ left, width, top: 0, height: plot.over.clientHeight }, false);
      },
      { passive: true },
    );
    plot.over.addEventListener("touchend", () => this.zoomToSelection(plot));
  }

  zoomToSelection(plot) {
    const { left, width } = plot.select;
    plot.setSelect({ width: 0 }, false);
    if (width > 4)
      this.onZoom(
        this.data.axis,
        [left, left + width].map((pixel) => plot.posToVal(pixel, "x")),
      );
  }

  /** About the cursor, or else the place that was last tapped, or else the middle. */
  zoomBy(factor) {
    const [low, high] = this.xEnds;
    const { left } = this.plot.cursor;
    const otherwise = low <= this.tapped && this.tapped <= high ? this.tapped : (low + high) / 2;
    const centre = left >= 0 ? this.plot.posToVal(left, "x") : otherwise;
    const ends = [low, high].map((end) => centre + (end - centre) * factor);
    // If there are points beyond the range, the nearest are among the data.
    const showsAll = low <= this.data.x[0] && this.data.x.at(-1) <= high;
    this.onZoom(this.data.axis, factor > 1 && showsAll ? null : ends);
  }

  onKey(event) {
    const { x } = this.data;
    const [first, last] = [
      x.findIndex((at) => at >= this.xEnds[0]),
      x.findLastIndex((at) => at <= this.xEnds[1]),
    ];
    const now = this.plot.cursor.left >= 0 ? this.plot.cursor.idx : last + 1;
    const stride = event.shiftKey ? 20 : 1;
    const moveTo = (index) => {
      const left = this.plot.valToPos(x[Math.min(Math.max(index, first), last)], "x");
      this.plot.setCursor({ left: Math.max(0, left), top: 0 });
    };
    const action = {
      ArrowLeft: () => moveTo(now - stride),
      ArrowRight: () => moveTo(now + stride),
      Home: () => moveTo(first),
      End: () => moveTo(last),
      "+": () => this.zoomBy(0.5),
      "=": () => this.zoomBy(0.5),
      "-": () => this.zoomBy(2),
      0: () => this.onZoom(this.data.axis, null),
    }[event.key];
    if (action && !(event.ctrlKey || event.metaKey || event.altKey)) {
      event.preventDefault();
      action();
    }
  }
}

/** Each value as the mean of those around it. Near an end there are fewer, so it never lags. */
function smoothed(values) {
  const places = values.flatMap((value, index) => (value === null ? [] : [index]));
  const found = [...values];
  places.forEach((index, at) => {
    const reach = Math.min(Math.round(places.length * SMOOTHED_SHARE), at, places.length - 1 - at);
    const near = places.slice(at - reach, at + reach + 1);
    found[index] = near.reduce((sum, other) => sum + values[other], 0) / near.length;
  });
  return found;
}

/** uPlot's three series for a line: the top and bottom of its band, and the line itself. */
function seriesOf(line) {
  const edge = {
    stroke: line.kind === "mean" ? "transparent" : `${line.colour}59`,
    width: 1,
    points: { show: false },
  };
  const dots = { show: false, filter: lonePoints, size: 5, fill: line.colour };
  const dash = line.kind === "apart" ? [4 * devicePixelRatio, 3 * devicePixelRatio] : undefined;
  return [edge, { ...edge }, { stroke: line.colour, width: dash ? 1 : 1.6, dash, points: dots }];
}

/** The points that no line would show, since each is between gaps or ends. */
function lonePoints(plot, series) {
  const points = plot.data[series]
    .map((value, index) => [value, index])
    .filter(([value]) => value !== undefined);
  const isDrawn = (place) => typeof points[place]?.[0] === "number";
  return points
    .filter((_, place) => isDrawn(place) && !isDrawn(place - 1) && !isDrawn(place + 1))
    .map(([, index]) => index);
}
