// The store overview page.
import { fetchJson } from "./api.js";
import { formatCount, formatTime } from "./format.js";
import { createElement, createTable, createUntrainedTag, createVideoName, createWarningCards } from "./page.js";
import { createPlayer } from "./player.js";
import { createWorstQueriesCard } from "./queries.js";
import { buildLink, getRoute, setPageName, updateHistoryState, updateRoute } from "./route.js";
import { createResultContents, createSearchBox, preloadModelOnInput } from "./search.js";
import { createThumbnail } from "./thumbnails.js";

const VIDEOS_PER_PAGE = 48;

let store; // reused when the user navigates back, since listing a large store takes seconds

export async function showOverview(main, route, signal) {
  const savedScrollY = history.state?.scrollY;
  if (!store || savedScrollY === undefined) store = await fetchJson("store", {}, signal);
  setPageName(store.store);
  const search = createStoreSearch(signal);
  main.replaceChildren(
    search.element,
    ...createWarningCards(store.warnings),
    ...(store.predictions ? [createWorstQueriesCard(store.predictions)] : []),
    createSetsCard(store),
    ...(store.failures.length ? [createFailuresCard(store.failures)] : []),
    createVideosCard(store, route),
  );
  if (route.sentence) await search.run(route.sentence); // its results change the page's height
  if (signal.aborted) return;
  if (savedScrollY !== undefined) scrollTo(0, savedScrollY);
  for (const name of ["scrollend", "click"]) {
    addEventListener(name, () => updateHistoryState({ scrollY }), { signal });
  }
}

/** The search box, with a player for the best moment. */
function createStoreSearch(pageSignal) {
  const preview = createElement("div.preview");

  function show(response, { sentence, signal, isSubmitted }) {
    const [{ moments }, { within }] = [response, getRoute()];
    const [best] = moments;
    if (best?.path) {
      const player = createPlayer(best.key, signal);
      (isSubmitted ? player.play : player.cue)(best.start_seconds, best.end_seconds);
      preview.append(player.element);
    }
    return createResultContents(response, true).map((content, index) => {
      const { key: video, start_seconds: start, end_seconds: end } = moments[index];
      return createElement("a.result", { href: buildLink({ video, sentence, within, start, end }) }, content);
    });
  }

  const view = { show, clear: () => preview.replaceChildren() };
  const search = createSearchBox(store.search, {}, "Describe a moment in any video", view, pageSignal);
  search.element.append(preview);
  preloadModelOnInput(search.element, store.videos[0]?.key);
  return { element: createElement("section.card.store-search", search.element), run: search.run };
}

const formatPairs = (object, separator) =>
  Object.entries(object)
    .map((pair) => pair.join(separator))
    .join(", ");

const formatDuration = (seconds) => (seconds < 7200 ? formatTime(seconds) : `${(seconds / 3600).toFixed(1)} h`);

function createCoverage({ videos, lacking, rows, video_seconds: seconds }) {
  return [
    createElement("div", `${videos.toLocaleString("en")} of ${formatCount(videos + lacking, "video")}`),
    createElement("progress", { max: videos + lacking || 1, value: videos }),
    createElement("small", `${formatDuration(seconds)}, ${formatCount(rows, "row")}`),
  ];
}

function createSetsCard({ feature_sets: sets }) {
  const rows = sets.map((set) => {
    const { summary: description, weights_origin: origin, licence } = set.details;
    return [
      [createElement("strong", set.name), createUntrainedTag(set), createElement("small.nowrap", set.id)],
      set.kind === "video" ? createCoverage(set) : formatCount(set.sentences, "sentence"),
      [description, createElement("small", formatPairs({ ...set.settings, dtype: set.dtype }, "="))],
      [origin, createElement("small", [licence, set.weights_digest.slice(0, 12)].filter(Boolean).join(" · "))],
      formatPairs(set.decoders, ": "),
    ];
  });
  const header = ["Set", "Coverage", "Configuration", "Weights", "Decoders"];
  return createElement("section.card.sets", createElement("h2", "Feature sets"), createTable(header, rows));
}

function createFailuresCard(failures) {
  const rows = failures.map(({ video_id: id, cause, path }) => [
    createElement("strong", id),
    cause,
    createElement("small", path),
  ]);
  const title = `${formatCount(failures.length, "video")} failed`;
  return createElement(
    "section.card.failures",
    createElement("h2", title),
    createTable(["Video", "Cause", "File"], rows),
  );
}

function createVideosCard({ videos, feature_sets: sets }, route) {
  const setCount = sets.filter((set) => set.kind === "video").length;
  const createTile = ({ id, key, duration, has_file: hasFile, queries, sets: storedSets }) =>
    createElement(
      "a.tile",
      { href: buildLink({ video: key }) },
      hasFile ? createThumbnail(key, duration / 2) : createElement("span.thumbnail"),
      createVideoName(id),
      createElement(
        "small",
        [formatTime(duration), queries && formatCount(queries, "step")].filter(Boolean).join(" · "),
        storedSets.length < setCount && createElement("span.tag.warning", `${storedSets.length} of ${setCount} sets`),
      ),
    );
  const name = "Filter by id";
  const filter = createElement("input", { type: "search", placeholder: name, ariaLabel: name });
  const [tiles, moreButton] = [createElement("div.tiles"), createElement("button", "Show more")];
  const [title, noMatchMessage] = [createElement("h2"), createElement("p.hint")];
  function showTiles(tileCount) {
    const text = filter.value.trim().toLowerCase();
    const matches = videos.filter(({ id }) => id.toLowerCase().includes(text));
    tiles.append(...matches.slice(tiles.childElementCount, tileCount).map(createTile));
    moreButton.hidden = tiles.childElementCount === matches.length;
    title.textContent = `${text && `${matches.length.toLocaleString("en")} of `}${formatCount(videos.length, "video")}`;
    noMatchMessage.textContent = `No video id contains “${filter.value.trim()}”.`;
    noMatchMessage.hidden = !text || matches.length > 0;
    updateHistoryState({ tileCount });
  }
  moreButton.onclick = () => showTiles(tiles.childElementCount + VIDEOS_PER_PAGE);
  filter.oninput = () => {
    updateRoute({ filter: filter.value });
    tiles.replaceChildren();
    showTiles(VIDEOS_PER_PAGE);
  };
  filter.value = route.filter ?? "";
  showTiles(history.state?.tileCount ?? VIDEOS_PER_PAGE);
  return createElement("section.card", createElement("div.heading", title, filter), noMatchMessage, tiles, moreButton);
}
