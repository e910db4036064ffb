// The transcript's lanes: its cues over time, and the words at the playhead.
import { createElement } from "./page.js";

const SOURCE_NAMES = { sidecar: "subtitle file", track: "subtitle track", whisper: "Whisper" };
const MAX_BARS = 200; // more are too narrow to read, and thousands slow down every repaint
const CHART_COLUMNS = 4096;

export function showTranscript(timeline, player, transcript, duration) {
  if (!transcript) return;
  const lane = timeline.addLane("transcript", "Transcript", createElement("small", SOURCE_NAMES[transcript.source]));
  if (!transcript.cues.length) return lane.show(createElement("small", "No speech"));
  const cues = transcript.cues.map(([start, end, text]) => ({ start, end, text }));
  const getCues = (first, last) => cues.filter(({ start, end }) => start <= last && first < end);
  const getBar = (cue) =>
    (cue.bar ??= timeline.createBar({ ...cue, title: cue.text, action: () => player.play(cue.start, cue.end) }));

  const speechChart = createSpeechChart(timeline, cues, duration);
  timeline.watchView((first, last) => {
    const visibleCues = getCues(first, last);
    lane.show(...(visibleCues.length > MAX_BARS ? [speechChart] : visibleCues.map(getBar)));
  });

  const caption = createElement("span.at-playhead", { dir: "auto" });
  timeline.addLane("caption", "At the playhead").show(caption);
  let currentCues = [];
  function updateCaption() {
    const seconds = player.getTime() + 0.001; // a seek to a cue's start may be rounded down
    const nextCues = getCues(seconds, seconds);
    if (nextCues.length === currentCues.length && nextCues.every((cue, index) => cue === currentCues[index])) return;
    for (const cue of currentCues) getBar(cue).ariaCurrent = null;
    for (const cue of nextCues) getBar(cue).ariaCurrent = "true";
    caption.textContent = caption.title = nextCues.map(({ text }) => text).join(" ");
    currentCues = nextCues;
  }
  player.on("time", updateCaption);
  updateCaption();
}

/** Marks the times at which anything is said. */
function createSpeechChart(timeline, cues, duration) {
  const [values, columnSeconds] = [new Uint8Array(CHART_COLUMNS), duration / CHART_COLUMNS];
  for (const { start, end } of cues) values.fill(1, Math.max(0, start / columnSeconds), Math.ceil(end / columnSeconds));
  return timeline.createChart(values, duration, 0, 1, () => "Zoom in to read the transcript", "--speech");
}
