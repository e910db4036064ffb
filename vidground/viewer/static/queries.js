// Annotated queries and the spans that a predictions file gives for them.
import { formatCount, formatSpan } from "./format.js";
import { createElement, createTable, createVideoName } from "./page.js";
import { buildLink } from "./route.js";

const HIT_IOU = 0.5;

const formatSpans = (spans) => spans.map((span) => formatSpan(...span)).join(", ");

function createIouTag({ iou, predicted_spans: predictedSpans }) {
  const text = predictedSpans.length ? `IoU ${iou.toFixed(2)}` : "no prediction";
  return createElement(iou < HIT_IOU ? "span.tag.warning" : "span.tag.success", text);
}

/** The store page's list of the queries with the lowest IoU. */
export function createWorstQueriesCard({ path, queries, unanswered, mean_iou: meanIou, worst }) {
  const rows = worst.map((query) => {
    const [start, end] = query.spans[0];
    const href = buildLink({ video: query.key, query: query.id, sentence: query.sentence, start, end });
    return [
      createIouTag(query),
      query.key ? createElement("a.link", { href }, query.sentence) : query.sentence,
      [createVideoName(query.video_id), !query.key && createElement("small", "not in the store")],
      formatSpans(query.spans),
      formatSpan(...query.predicted_spans[0]),
    ];
  });
  const summary = [
    path,
    `mIoU ${(100 * meanIou).toFixed(2)} on ${formatCount(queries, "query", "queries")}`,
    unanswered && `${unanswered.toLocaleString("en")} without a prediction, which are not listed`,
  ];
  return createElement(
    "section.card.worst",
    createElement("h2", "Worst queries"),
    createElement("p.hint", summary.filter(Boolean).join(" · ")),
    createTable(["Overlap", "Sentence", "Video", "Annotated", "Predicted"], rows),
  );
}

/**
 * Adds the lanes of a video's `queries`. A click on one calls `onSelect(query)`.
 * Returns their list, and `highlight(query)`, which shows one query's ranked spans, or none for null.
 */
export function showQueries(timeline, player, queries, onSelect) {
  const annotatedLane = timeline.addLane("queries", "Annotated");
  const predictedLane = timeline.addLane("predictions", "Predicted", createElement("small", "first span"));
  const rankedLane = timeline.addLane("ranked", "Ranked", createElement("small", "selected query"));
  const elementsByQuery = new Map(queries.map((query) => [query, []]));

  function select(query, span) {
    if (span) player.play(...span);
    onSelect(query);
  }

  function createSpan(query, [start, end], title) {
    const action = () => select(query, [start, end]);
    const bar = timeline.createBar({ start, end, text: query.sentence, title, action });
    elementsByQuery.get(query).push(bar);
    return { start, end, bar };
  }

  function createPredictedSpan(query) {
    const span = createSpan(query, query.predicted_spans[0], `IoU ${query.iou.toFixed(2)}: ${query.sentence}`);
    span.bar.classList.toggle("miss", query.iou < HIT_IOU);
    return span;
  }

  function createRow(query) {
    const onclick = () => {
      select(query, query.spans[0]);
      scrollTo({ top: 0, behavior: "smooth" });
    };
    const content = [createElement("small", formatSpans(query.spans)), createElement("span", query.sentence)];
    const row = createElement("button.step", { onclick }, content, query.predicted_spans && createIouTag(query));
    elementsByQuery.get(query).push(row);
    return row;
  }

  function highlight(selectedQuery) {
    for (const [query, elements] of elementsByQuery) {
      for (const element of elements) element.ariaCurrent = query === selectedQuery ? "true" : null;
    }
    const spans = (selectedQuery?.predicted_spans ?? []).map(([start, end], index) => {
      const action = () => player.play(start, end);
      return { start, end, text: index + 1, title: `Rank ${index + 1}`, best: index === 0, action };
    });
    if (spans.length > 1) rankedLane.show(...timeline.createBars(spans));
    else rankedLane.hide();
  }

  const annotatedSpans = queries.flatMap((query) => query.spans.map((span) => createSpan(query, span, query.sentence)));
  const predictedSpans = queries.filter((query) => query.predicted_spans?.length).map(createPredictedSpan);
  if (annotatedSpans.length) annotatedLane.show(...timeline.createBars(annotatedSpans));
  if (predictedSpans.length) predictedLane.show(...timeline.createBars(predictedSpans));
  const heading = createElement("h2", formatCount(queries.length, "annotated step"));
  return { card: createElement("section.card", { hidden: !queries.length }, heading, queries.map(createRow)), highlight };
}
