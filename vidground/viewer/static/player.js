// The playhead, and a video element that plays any video of the store and can stop at a span's end.
import { buildApiUrl, fetchJson, TransientError } from "./api.js";
import { createElement, createErrorMessage } from "./page.js";
import { streamSegments } from "./segments.js";

const MIN_PLAY_SECONDS = 1;

/**
 * `onOpen(playback)` is called if the video has a usable file. Without one, the playhead still seeks.
 * The player dispatches "time" when the playhead moves, and "select" with a `detail` of {start, end}
 * when a span is played, or of {start} after any other seek.
 */
export function createPlayer(key, signal, onOpen) {
  const video = createElement("video", { controls: true, preload: "auto", playsInline: true });
  const notice = createElement("div.notice");
  const element = createElement("div.player", video, notice);
  const events = new EventTarget();
  const dispatch = (name, detail) => signal.aborted || events.dispatchEvent(new CustomEvent(name, { detail }));
  let [seekSeconds, stopSeconds, shouldPlay] = [0, null, false];
  let animationFrame;

  const getTime = () => (video.readyState ? video.currentTime : seekSeconds);

  function updateTime() {
    if (stopSeconds !== null && video.readyState && !video.seeking && getTime() >= stopSeconds - 0.03) {
      stopSeconds = null;
      video.pause();
    }
    dispatch("time");
    cancelAnimationFrame(animationFrame);
    if (!video.paused) animationFrame = requestAnimationFrame(updateTime);
  }
  for (const name of ["timeupdate", "play"]) video.addEventListener(name, updateTime);
  video.addEventListener("seeking", () => {
    if (Math.abs(video.currentTime - seekSeconds) <= 0.1) return;
    [seekSeconds, stopSeconds] = [video.currentTime, null]; // a seek with the browser's controls
    dispatch("select", { start: seekSeconds });
  });
  signal.addEventListener("abort", () => {
    video.removeAttribute("src");
    video.load(); // aborts the download
  });

  function showError(error, retry) {
    if (!signal.aborted) notice.replaceChildren(error ? createErrorMessage(error, retry) : "");
  }

  function setPosition(seconds, endSeconds) {
    video.currentTime = seekSeconds = Math.max(0, seconds);
    stopSeconds = endSeconds;
    updateTime();
  }

  function seek(seconds) {
    setPosition(seconds, null);
    dispatch("select", { start: seekSeconds });
  }

  /** Moves to a span without playing it. A very short one is extended to MIN_PLAY_SECONDS. */
  function cue(start, end) {
    const margin = Math.max(0, MIN_PLAY_SECONDS - Math.max(0, end - start));
    setPosition(start - margin / 2, Math.max(start, end) + margin / 2);
    dispatch("select", { start, end });
  }

  function resume() {
    shouldPlay = true;
    // A browser may reject play() until the user interacts with the page. The position is still set.
    if (video.src) video.play().catch(() => {});
  }

  function play(start, end) {
    cue(start, end);
    resume();
  }

  /** Calls `setSource`, and keeps the position and whether the video is playing. */
  function replaceSource(setSource) {
    seekSeconds = getTime();
    if (video.readyState) shouldPlay = !video.paused;
    showError(null);
    setSource();
    video.currentTime = seekSeconds;
    if (shouldPlay) resume();
  }

  function openSegments(playback) {
    video.onloadedmetadata = null;
    video.onerror = () => showError(new Error(`This browser cannot play it: ${video.error.message}`));
    replaceSource(() => streamSegments(video, key, playback, showError, signal).catch(showError));
  }

  function openFile(playback) {
    // Without the video codec, a browser either fails or plays only the audio.
    video.onloadedmetadata = () => video.videoWidth || openSegments(playback);
    video.onerror = () => {
      if (signal.aborted) return;
      if (video.error.code !== MediaError.MEDIA_ERR_NETWORK) return openSegments(playback);
      const error = new TransientError("The download was interrupted. Check that `vidground view` is running.");
      showError(error, () => {
        openFile(playback);
        resume(); // the error has paused the video
      });
    };
    replaceSource(() => (video.src = buildApiUrl("file", { video: key })));
  }

  async function open() {
    try {
      const playback = await fetchJson("playback", { video: key }, signal);
      [video.hidden, element.title] = [false, playback.path];
      (playback.direct ? openFile : openSegments)(playback);
      onOpen?.(playback);
    } catch (error) {
      video.hidden = true;
      showError(error, open);
    }
  }

  open();
  const on = (name, listener) => events.addEventListener(name, ({ detail }) => listener(detail));
  return { element, getTime, seek, cue, play, on };
}
