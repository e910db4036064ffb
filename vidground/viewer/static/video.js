// The video page: player, search, and the lanes of the timeline.
import { fetchJson } from "./api.js";
import { showFeatureLanes } from "./feature_lanes.js";
import { formatScores } from "./format.js";
import { createElement, createErrorMessage, createWarningCards, fetchImage } from "./page.js";
import { createPlayer } from "./player.js";
import { showQueries } from "./queries.js";
import { setPageName, updateRoute } from "./route.js";
import { createResultContents, createSearchBox, preloadModelOnInput } from "./search.js";
import { createTimeline } from "./timeline.js";
import { showTranscript } from "./transcript.js";

const roundSeconds = (seconds) => seconds && Number(seconds.toFixed(3));

export async function showVideo(main, route, signal) {
  const scope = { video: route.video };
  const video = await fetchJson("video", scope, signal);
  setPageName(video.id);
  const player = createPlayer(route.video, signal, ({ aspect }) => timeline.showThumbnails(route.video, aspect));
  const timeline = createTimeline(video.duration, player, signal);
  showTranscript(timeline, player, video.transcript, video.duration);
  const queriesView = showQueries(timeline, player, video.queries, (query) => {
    selectQuery(query);
    search.run(query.sentence);
  });
  const resultsView = createResultsView(timeline, player, scope);
  const search = createSearchBox(video.search, scope, "Describe a moment in this video", resultsView, signal);
  preloadModelOnInput(search.element, route.video);
  search.element.addEventListener("submit", () => selectQuery(null));

  function selectQuery(query) {
    queriesView.highlight(query);
    updateRoute({ query: query?.id, ...(query && { sentence: query.sentence }) });
  }

  main.replaceChildren(
    ...createWarningCards(video.warnings),
    createElement("div.stage", player.element, createElement("section.card", search.element)),
    timeline.element,
    resultsView.mapsCard,
    queriesView.card,
  );
  scrollTo(0, 0);
  queriesView.highlight(video.queries.find(({ id }) => id === route.query));
  const [start, end] = [Number(route.start ?? 0), Number(route.end)];
  if (Number.isFinite(start)) Number.isFinite(end) ? player.play(start, end) : player.seek(start);
  player.on("select", (span) => updateRoute({ start: roundSeconds(span.start), end: roundSeconds(span.end) }));
  if (route.sentence) search.run(route.sentence);
  showFeatureLanes(timeline, player, video.sets, scope, signal);
}

/** Draws a search's moments, score curve and 2D maps. See `createSearchBox`. */
function createResultsView(timeline, player, scope) {
  const curveLabel = createElement("span");
  const [momentsLane, curveLane] = [timeline.addLane("moments", "Found"), timeline.addLane("curve", curveLabel)];
  const mapsCard = createElement("section.card.maps", { hidden: true });

  function clear() {
    momentsLane.hide();
    curveLane.hide();
    mapsCard.replaceChildren();
    mapsCard.hidden = true;
  }

  function showCurve({ name, values, end_seconds: end }) {
    curveLabel.textContent = name;
    const range = [Math.min(...values), Math.max(...values)];
    curveLane.show(timeline.createChart(values, end, ...range, (value) => `${name} ${formatScores([value])}`));
  }

  async function showMaps(sentence, signal) {
    const figure = await fetchImage("maps", { ...scope, sentence }, signal).catch(createErrorMessage);
    if (signal.aborted) return;
    figure.alt = "The model's score for each start and end";
    mapsCard.replaceChildren(createElement("h2", "2D temporal maps"), figure);
    mapsCard.hidden = false;
  }

  function show(response, { sentence, signal, isSubmitted }) {
    const { moments, curve, has_maps: hasMaps } = response;
    const scoreTexts = formatScores(moments.map(({ score }) => score));
    const spans = moments.map(({ start_seconds: start, end_seconds: end }, index) => ({
      start,
      end,
      text: index + 1,
      title: `Score ${scoreTexts[index]}`,
      best: index === 0,
      action: () => player.play(start, end),
    }));
    momentsLane.show(...timeline.createBars(spans));
    if (curve) showCurve(curve);
    if (hasMaps) showMaps(sentence, signal);
    if (isSubmitted) spans[0]?.action();
    return createResultContents(response).map((content, index) =>
      createElement("button.result", { onclick: spans[index].action }, content),
    );
  }

  return { clear, show, mapsCard };
}
