// The search box, for one video or the whole store.
import { fetchJson } from "./api.js";
import { formatCount, formatScores, formatSpan } from "./format.js";
import { createElement, createErrorMessage, createVideoName } from "./page.js";
import { getRoute, updateRoute } from "./route.js";
import { createThumbnail } from "./thumbnails.js";

const MODALITY_NAMES = { visual: "Pictures", speech: "Speech" };

let isModelRequested = false;

/**
 * `scope` is {video} or {}. Each search calls `view.clear()`. If it succeeds, `view.show(response,
 * {sentence, signal, isSubmitted})` returns the result elements. The next search aborts `signal`.
 */
export function createSearchBox(state, scope, placeholder, view, pageSignal) {
  const input = createElement("input", { type: "search", placeholder, ariaLabel: placeholder, required: true });
  const button = createElement("button.primary", "Search");
  const modalitySelect = createElement(
    "select",
    { ariaLabel: "Search in", hidden: !(state.modalities?.length > 1) },
    [["", "Pictures and speech"], ...Object.entries(MODALITY_NAMES)].map(([value, name]) => new Option(name, value)),
  );
  if (!modalitySelect.hidden && getRoute().within in MODALITY_NAMES) modalitySelect.value = getRoute().within;
  const results = createElement("div.results", { ariaLive: "polite" });
  const status = createElement("p.hint", state.unavailable_reason ?? state.model);
  input.disabled = button.disabled = Boolean(state.unavailable_reason);
  let controller = new AbortController();

  async function run(sentence, isSubmitted = false) {
    if (state.unavailable_reason) return;
    controller.abort();
    controller = new AbortController();
    const signal = AbortSignal.any([controller.signal, pageSignal]);
    isModelRequested = true;
    input.value = sentence;
    status.textContent = "Searching… The first search loads the model.";
    const query = { sentence, ...(modalitySelect.value && { within: modalitySelect.value }) };
    updateRoute({ within: null, ...query });
    results.replaceChildren();
    view.clear();
    const response = await fetchJson("search", { ...scope, ...query }, signal).catch((error) => error);
    if (signal.aborted) return;
    if (response instanceof Error) {
      status.textContent = "";
      results.append(createErrorMessage(response, () => run(sentence, isSubmitted)));
      return;
    }
    status.replaceChildren(createSummary(response));
    results.append(...view.show(response, { sentence, signal, isSubmitted }));
    if (!response.moments.length) results.append(createElement("p.hint", "No moment matches this sentence."));
  }

  const form = createElement("form.search", input, button);
  modalitySelect.onchange = () => input.value && form.requestSubmit();
  form.onsubmit = (event) => {
    event.preventDefault();
    run(input.value, true);
  };
  return { element: createElement("div.search-box", form, createElement("div.search-status", status, modalitySelect), results), run };
}

/** Searches one video when the user first types in `element`, so that the model loads meanwhile. */
export function preloadModelOnInput(element, video) {
  element.oninput = () => {
    if (video && !isModelRequested) fetchJson("search", { video, sentence: "a video" }).catch(() => {});
    isModelRequested = true;
  };
}

function createSummary({ model, sets, coverage, is_truncated: isTruncated }) {
  const coverageText =
    coverage && `Searched ${coverage.searched.toLocaleString("en")} of ${formatCount(coverage.stored, "video")}`;
  return createElement(
    "span",
    createElement("span.model", `${model} (${sets.join(", ")})`),
    coverage && createElement(coverage.searched < coverage.stored ? "span.tag.warning" : "span.tag", coverageText),
    isTruncated &&
      createElement("span.search-warning", "The sentence exceeds the text encoder's token limit, so it was truncated."),
  );
}

/** Returns the content of each moment's result element. */
export function createResultContents({ moments, modalities }, includeVideoNames) {
  const scoreTexts = formatScores(moments.map(({ score }) => score));
  const createTag = (modality) => createElement(`span.tag.${modality}`, MODALITY_NAMES[modality].toLowerCase());
  return moments.map(({ key, video_id: id, start_seconds: start, end_seconds: end, path, matched, quote }, index) => [
    path ? createThumbnail(key, (start + end) / 2) : createElement("span.thumbnail"),
    createElement("span.rank", index + 1),
    createElement(
      "span.description",
      includeVideoNames && createVideoName(id),
      createElement("span", formatSpan(start, end), modalities.includes("speech") && matched.map(createTag)),
      quote && createElement("q", { title: quote, dir: "auto" }, quote),
    ),
    createElement("span.score", { title: "Score" }, scoreTexts[index]),
  ]);
}
