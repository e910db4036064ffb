// Formatting of times, scores and counts.

const [MIN_SCORE_DIGITS, MAX_SCORE_DIGITS] = [3, 6];

export function formatTime(seconds, digits = 0) {
  if (seconds < 0) return `-${formatTime(-seconds, digits)}`;
  const rounded = Number(seconds.toFixed(digits));
  const [hours, minutes] = [Math.floor(rounded / 3600), Math.floor(rounded / 60) % 60];
  const secondsText = (rounded % 60).toFixed(digits).padStart(digits ? digits + 3 : 2, "0");
  return hours ? `${hours}:${String(minutes).padStart(2, "0")}:${secondsText}` : `${minutes}:${secondsText}`;
}

export const formatSpan = (start, end) => `${formatTime(start, 1)} – ${formatTime(end, 1)}`;

/** Uses the fewest significant digits at which different `scores` read differently. */
export function formatScores(scores) {
  for (let digits = MIN_SCORE_DIGITS; ; digits += 1) {
    const texts = scores.map((score) => score.toPrecision(digits));
    if (new Set(texts).size === new Set(scores).size || digits === MAX_SCORE_DIGITS) return texts;
  }
}

export const formatCount = (count, noun, plural = `${noun}s`) =>
  `${count.toLocaleString("en")} ${count === 1 ? noun : plural}`;
