// Thumbnails are requested only while visible, and a few at a time: a browser opens six
// connections per server, and search and playback must not queue behind them.
import { createElement, fetchImage } from "./page.js";

const MAX_CONCURRENT_THUMBNAILS = 2;
const requests = new WeakMap();
const visibleThumbnails = new Set();
let inFlightCount = 0;

const visibilityObserver = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) visibleThumbnails[isIntersecting ? "add" : "delete"](target);
  loadThumbnails();
});

function loadThumbnails() {
  const isResult = (thumbnail) => Boolean(thumbnail.closest(".result"));
  for (const thumbnail of [...visibleThumbnails].sort((a, b) => isResult(b) - isResult(a))) {
    if (inFlightCount === MAX_CONCURRENT_THUMBNAILS) return;
    visibleThumbnails.delete(thumbnail);
    visibilityObserver.unobserve(thumbnail);
    if (!thumbnail.isConnected) continue;
    inFlightCount += 1;
    fetchImage("still", requests.get(thumbnail))
      .then(
        (image) => thumbnail.append(image),
        (error) => (thumbnail.title = error.message),
      )
      .finally(() => {
        inFlightCount -= 1;
        loadThumbnails();
      });
  }
}

export function createThumbnail(video, seconds) {
  const thumbnail = createElement("span.thumbnail");
  requests.set(thumbnail, { video, seconds: seconds.toFixed(3) });
  visibilityObserver.observe(thumbnail);
  return thumbnail;
}
