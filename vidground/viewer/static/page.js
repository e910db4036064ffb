// DOM construction. Text is only ever inserted as text nodes.
import { fetchBlob, TransientError } from "./api.js";

/** createElement("a.result", {href}, "text", child) assigns properties and skips empty children. */
export function createElement(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const part of parts.flat()) {
    if (part?.constructor === Object) Object.assign(element, part);
    else if (part || part === 0) element.append(part);
  }
  return element;
}

/** Offers `retry` if the error is transient. */
export function createErrorMessage(error, retry) {
  const button = retry && error instanceof TransientError && createElement("button", { onclick: retry }, "Retry");
  return createElement("p.error", { role: "alert" }, error.message, button);
}

/** Returns no element for no `messages`, and otherwise one. */
export function createWarningCards(messages) {
  const paragraphs = messages.map((message) => createElement("p.error", message));
  return messages.length ? [createElement("section.card.warnings", createElement("div.scrollable", paragraphs))] : [];
}

export async function fetchImage(name, parameters, signal) {
  const source = URL.createObjectURL(await fetchBlob(name, parameters, signal));
  return createElement("img", { src: source, alt: "", onload: () => URL.revokeObjectURL(source) });
}

export const createUntrainedTag = (set) => set.untrained && createElement("span.tag.warning", "untrained");

/** Wraps at separators and is never truncated, since ids often differ only at their end. */
export const createVideoName = (videoId) =>
  createElement(
    "strong.video-name",
    videoId.split(/(?<=[_/.])/).flatMap((part) => [part, createElement("wbr")]),
  );

export function createTable(header, rows) {
  const createRow = (tag, cells) =>
    createElement(
      "tr",
      cells.map((cell) => createElement(tag, cell)),
    );
  const body = createElement(
    "tbody",
    rows.map((cells) => createRow("td", cells)),
  );
  return createElement("div.scrollable", createElement("table", createElement("thead", createRow("th", header)), body));
}
