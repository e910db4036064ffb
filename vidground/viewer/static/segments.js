// Playback of transcoded segments through Media Source Extensions.
import { fetchArrayBuffer } from "./api.js";

const PREFETCH_SEGMENTS = 3;
const RETRY_DELAYS_SECONDS = [0.25, 1]; // further retries wait for the user

const waitForEvent = (target, ...eventNames) =>
  new Promise((resolve) => {
    const controller = new AbortController();
    controller.signal.onabort = resolve;
    for (const name of eventNames) target.addEventListener(name, () => controller.abort(), controller);
  });

/**
 * The server transcodes only a few seconds ahead of the playhead, so any seek is fast.
 * `showError(error, retry)` reports a segment that keeps failing, and `showError(null)` clears that.
 */
export async function streamSegments(video, key, playback, showError, signal) {
  const { duration, segment_seconds: segmentSeconds } = playback;
  const source = new MediaSource();
  video.src = URL.createObjectURL(source);
  await waitForEvent(source, "sourceopen");
  source.duration = duration;
  const codecs = `vp09.00.31.08${playback.has_audio ? ",flac" : ""}`;
  const buffer = source.addSourceBuffer(`video/mp4; codecs="${codecs}"`);
  const segmentCount = Math.max(1, Math.ceil((duration - 0.05) / segmentSeconds));
  const bufferedIndices = new Set();
  const getCurrentIndex = () => Math.min(Math.floor(video.currentTime / segmentSeconds), segmentCount - 1);
  const findMissingIndex = () =>
    Array.from({ length: PREFETCH_SEGMENTS }, (_, offset) => getCurrentIndex() + offset).find(
      (index) => index < segmentCount && !bufferedIndices.has(index),
    );
  let failureCount = 0;

  async function waitForRetry(error) {
    const delaySeconds = RETRY_DELAYS_SECONDS[failureCount++];
    if (delaySeconds) return new Promise((resolve) => setTimeout(resolve, 1000 * delaySeconds));
    await Promise.race([new Promise((retry) => showError(error, retry)), waitForEvent(video, "seeking", "play")]);
    showError(null);
  }

  while (!signal.aborted) {
    const index = findMissingIndex();
    if (index === undefined) {
      // The last frames are only played once the stream has ended. Appending opens it again.
      if (getCurrentIndex() + PREFETCH_SEGMENTS >= segmentCount && source.readyState === "open") source.endOfStream();
      await waitForEvent(video, "timeupdate", "seeking", "emptied");
      continue;
    }
    const data = await fetchArrayBuffer("segment", { video: key, index }, signal).catch(waitForRetry);
    if (!data) continue;
    failureCount = 0;
    // Remove segments far from the playhead before the browser evicts any without notification.
    for (const staleIndex of [...bufferedIndices].filter(
      (other) => Math.abs(other - getCurrentIndex()) > 2 * PREFETCH_SEGMENTS,
    )) {
      buffer.remove(staleIndex * segmentSeconds, (staleIndex + 1) * segmentSeconds);
      bufferedIndices.delete(staleIndex);
      await waitForEvent(buffer, "updateend");
    }
    buffer.timestampOffset = index * segmentSeconds;
    buffer.appendWindowEnd = index === segmentCount - 1 ? duration + 0.1 : Infinity;
    buffer.appendBuffer(data);
    await waitForEvent(buffer, "updateend");
    bufferedIndices.add(index);
    bufferedIndices.delete(index + 1); // the last frame may have overwritten that segment's keyframe
  }
}
