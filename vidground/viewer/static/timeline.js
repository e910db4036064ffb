// Lanes over one time axis, with a playhead and zoom.
import { formatSpan, formatTime } from "./format.js";
import { createElement } from "./page.js";
import { createThumbnail } from "./thumbnails.js";

const TICK_SECONDS = [0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400];
const [TICK_PIXELS, THUMBNAIL_HEIGHT_PIXELS, LABEL_PIXELS] = [64, 48, 150];
const [MIN_VIEW_SECONDS, MAX_ZOOM] = [4, 128];
const FOLLOW_DELAY_SECONDS = 1; // after the user scrolls

export function createTimeline(duration, player, signal) {
  const formatPercent = (seconds) => `${(100 * seconds) / duration}%`;
  const playhead = createElement("div.playhead");
  const laneContainer = createElement("div.lanes", createElement("div.overlay", playhead));
  const scroller = createElement("div.scroller", laneContainer);
  const redrawCallbacks = [];
  let zoom = 1;

  /** Adds a labeled row, hidden until `show` fills it. */
  function addLane(kind, ...label) {
    const track = createElement("div.track");
    const row = createElement(`div.lane.${kind}`, { hidden: true }, createElement("div.label", label), track);
    track.onclick = (event) => player.seek(getEventSeconds(event, track));
    laneContainer.append(row);
    const show = (...content) => {
      track.replaceChildren(...content);
      row.hidden = false;
    };
    const hide = () => {
      track.replaceChildren();
      row.hidden = true;
    };
    return { row, track, show, hide };
  }

  function getEventSeconds(event, track) {
    const { left, width } = track.getBoundingClientRect();
    return ((event.clientX - left) / width) * duration;
  }

  function positionElement(element, start, end) {
    Object.assign(element.style, { left: formatPercent(start), width: formatPercent(end - start) });
    return element;
  }

  /** A button for {start, end, text, title, action, best}. */
  function createBar({ start, end, text, title, action, best }) {
    const bar = createElement("button.bar", { title: `${title} (${formatSpan(start, end)})` }, text);
    bar.classList.toggle("best", Boolean(best));
    bar.onclick = (event) => {
      event.stopPropagation();
      action();
    };
    const [first, last] = [start, end].map((seconds) => Math.max(0, Math.min(seconds, duration)));
    positionElement(bar, first, Math.max(first, last));
    bar.style.left = `min(${bar.style.left}, 100% - var(--min-bar-width))`;
    return bar;
  }

  /** Rows of the `spans`' bars, stacked where they overlap. A span may have its own `bar`. */
  function createBars(spans) {
    const rows = [];
    for (const span of spans.toSorted((a, b) => a.start - b.start)) {
      let row = rows.find(({ endSeconds }) => endSeconds <= span.start + 1e-6);
      if (!row) rows.push((row = { element: createElement("div.bars") }));
      row.endSeconds = span.end;
      row.element.append(span.bar ?? createBar(span));
    }
    return rows.map(({ element }) => element);
  }

  /** Draws `values` as equal-width columns from 0 to `end` seconds, scaled from `low` to `high`. */
  function createChart(values, end, low, high, format, colorProperty = "--accent") {
    const canvas = createElement("canvas", { width: values.length, height: 64 });
    const context = canvas.getContext("2d");
    context.fillStyle = getComputedStyle(document.body).getPropertyValue(colorProperty);
    values.forEach((value, x) => context.fillRect(x, 64, 1, (-64 * (value - low)) / (high - low || 1)));
    canvas.onmousemove = (event) => {
      const x = Math.floor((event.offsetX / canvas.clientWidth) * values.length);
      canvas.title = format(values[Math.max(0, Math.min(x, values.length - 1))]);
    };
    return positionElement(canvas, 0, end);
  }

  const getTrackPixels = () => Math.max(200, scroller.clientWidth - LABEL_PIXELS) * zoom;

  function redraw() {
    laneContainer.style.width = `${LABEL_PIXELS + getTrackPixels()}px`;
    for (const draw of redrawCallbacks) draw();
  }

  const ruler = addLane("ruler");
  redrawCallbacks.push(() => {
    const step = TICK_SECONDS.find((s) => (s / duration) * getTrackPixels() >= TICK_PIXELS) ?? duration;
    const starts = Array.from({ length: Math.ceil(duration / step) }, (_, index) => index * step);
    ruler.show(
      ...starts.map((s) => positionElement(createElement("span.tick", formatTime(s, step < 1 ? 1 : 0)), s, s + step)),
    );
  });

  const frames = addLane("frames", "Frames");
  function showThumbnails(key, aspect) {
    const draw = () => {
      const count = Math.ceil(getTrackPixels() / (THUMBNAIL_HEIGHT_PIXELS * Math.max(aspect, 1)));
      if (count === frames.track.childElementCount) return;
      frames.show(...Array.from({ length: count }, (_, i) => createThumbnail(key, ((i + 0.5) * duration) / count)));
    };
    redrawCallbacks.push(draw);
    draw();
  }

  const timeLabel = createElement("span.time");
  const [zoomOutButton, zoomInButton] = [
    ["−", "Zoom out", 0.5],
    ["+", "Zoom in", 2],
  ].map(([sign, name, factor]) =>
    createElement("button", { title: `${name} (${sign})`, ariaLabel: name, onclick: () => setZoom(zoom * factor) }, sign),
  );
  function zoomOnKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input")) return;
    ({ "+": zoomInButton, "=": zoomInButton, "-": zoomOutButton })[event.key]?.click();
  }
  addEventListener("keydown", zoomOnKey, { signal });

  const getViewPixels = () => scroller.clientWidth - LABEL_PIXELS;
  const getViewOffset = (seconds) => (seconds / duration) * getTrackPixels() - scroller.scrollLeft;
  const isVisible = (seconds) => zoom === 1 || (getViewOffset(seconds) >= 0 && getViewOffset(seconds) <= getViewPixels());
  let [displayedSeconds, centeredScrollLeft, userScrollMilliseconds] = [0, 0, -Infinity];

  function centerPlayhead() {
    scroller.scrollLeft += getViewOffset(player.getTime()) - getViewPixels() / 2;
    centeredScrollLeft = scroller.scrollLeft;
  }

  function setZoom(level) {
    zoom = level;
    zoomOutButton.disabled = zoom === 1;
    zoomInButton.disabled = zoom === MAX_ZOOM || duration / zoom < 2 * MIN_VIEW_SECONDS;
    redraw();
    centerPlayhead();
  }

  /** Follows a playhead that leaves the view, but not one that the user has scrolled away from. */
  function updatePlayhead() {
    const wasVisible = isVisible(displayedSeconds);
    displayedSeconds = Math.min(player.getTime(), duration);
    playhead.style.left = formatPercent(displayedSeconds);
    timeLabel.textContent = `${formatTime(displayedSeconds, 1)} / ${formatTime(duration, 1)}`;
    const isScrolling = performance.now() - userScrollMilliseconds < 1000 * FOLLOW_DELAY_SECONDS;
    if (wasVisible && !isScrolling && !isVisible(displayedSeconds)) centerPlayhead();
  }
  scroller.onscroll = () => {
    if (scroller.scrollLeft !== centeredScrollLeft) userScrollMilliseconds = performance.now();
  };
  player.on("time", updatePlayhead);
  player.on("select", () => isVisible(player.getTime()) || centerPlayhead());
  updatePlayhead();

  /** Calls `listener(start, end)` with the visible seconds, now and whenever they change. */
  function watchView(listener) {
    const notify = () => {
      const start = (scroller.scrollLeft / getTrackPixels()) * duration;
      listener(start, start + duration / zoom);
    };
    redrawCallbacks.push(notify);
    scroller.addEventListener("scroll", notify);
    notify();
  }

  const resizeObserver = new ResizeObserver(() => requestAnimationFrame(redraw));
  resizeObserver.observe(scroller);
  signal.addEventListener("abort", () => resizeObserver.disconnect());
  setZoom(1);
  const heading = createElement("div.heading", createElement("h2", "Timeline"), timeLabel, zoomOutButton, zoomInButton);
  const element = createElement("section.card.timeline", heading, scroller);
  return { element, addLane, positionElement, createBar, createBars, createChart, showThumbnails, watchView };
}
