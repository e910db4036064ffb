// The lanes of a video's stored features: a heatmap for each set, and its top classes.
import { fetchJson } from "./api.js";
import { formatCount } from "./format.js";
import { createElement, createErrorMessage, createUntrainedTag, fetchImage } from "./page.js";

/** The end of a set's last row before clipping to the duration, since rows are drawn equally wide. */
const getGridEndSeconds = ({ entry }) => entry.rows * entry.stride_seconds;

export async function showFeatureLanes(timeline, player, sets, scope, signal) {
  const classLanes = new Map();
  for (const set of sets) {
    const { rows, width, provenance } = set.entry;
    const metadata = Object.entries({ id: set.id, ...set.settings, ...provenance });
    const title = metadata.map((pair) => pair.join(": ")).join("\n");
    const name = createElement("div", { title }, createElement("strong", set.name), createUntrainedTag(set));
    const lane = timeline.addLane("heatmap", name, createElement("small", `${formatCount(rows, "row")} × ${width}`));
    lane.show();
    fetchImage("heatmap", { ...scope, set: set.id }, signal).then(
      (image) => lane.show(timeline.positionElement(image, 0, getGridEndSeconds(set))),
      (error) => lane.show(createErrorMessage(error)),
    );
    classLanes.set(set.id, lane);
  }
  // One set at a time, as each may load a network.
  for (const id of await fetchJson("classifiable", scope, signal).catch(() => [])) {
    const end = getGridEndSeconds(sets.find((set) => set.id === id));
    const rows = await fetchJson("classes", { ...scope, set: id }, signal).then(
      ({ tracks, top_classes: topClasses }) => [
        createTopClassesRow(timeline, player, topClasses, end),
        ...createClassRows(timeline, tracks, end),
      ],
      (error) => [createClassRow(timeline, "Classes", createElement("small", { title: error.message }, error.message))],
    );
    classLanes.get(id).row.after(...rows);
  }
}

function createClassRow(timeline, label, content) {
  const lane = timeline.addLane("class", createElement("span", { title: label }, label));
  lane.show(content);
  return lane.row;
}

/** Shows the top classes at the playhead, which may differ from those of the whole video. */
function createTopClassesRow(timeline, player, topClasses, end) {
  const text = createElement("small.at-playhead.top-classes");
  let displayedColumn;
  function update() {
    const column = Math.floor((player.getTime() / end) * topClasses.length);
    if (column === displayedColumn) return;
    displayedColumn = column;
    const classes = topClasses[Math.min(column, topClasses.length - 1)].filter(([, percent]) => percent);
    text.textContent = classes.map(([label, percent]) => `${label} ${percent}%`).join(" · ");
  }
  player.on("time", update);
  update();
  return createClassRow(timeline, "At the playhead", text);
}

function createClassRows(timeline, tracks, end) {
  const maxProbability = Math.max(...tracks.map(({ values }) => Math.max(...values)));
  return tracks.map(({ label, values }) => {
    const format = (value) => `${label}: ${Math.round(100 * value)}%`;
    return createClassRow(timeline, label, timeline.createChart(values, end, 0, maxProbability, format));
  });
}
