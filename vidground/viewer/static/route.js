// The URL fragment holds the page state, so that reloading, history navigation and links work.

export const buildLink = (parameters) =>
  `#${new URLSearchParams(Object.entries(parameters).filter(([, value]) => (value ?? "") !== ""))}`;

export const getRoute = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

/** Changes the URL without navigating. A parameter that is null or empty is removed. */
export function updateRoute(parameters) {
  history.replaceState(history.state, "", buildLink({ ...getRoute(), ...parameters }));
  updateTitle();
}

/** Saves state that belongs to this history entry but not in a bookmark, such as `scrollY`. */
export const updateHistoryState = (values) => history.replaceState({ ...history.state, ...values }, "");

export function setPageName(name) {
  document.querySelector("#title").textContent = name;
  updateTitle();
}

function updateTitle() {
  const pageName = document.querySelector("#title").textContent;
  document.title = [getRoute().sentence, pageName, "vidground"].filter(Boolean).join(" · ");
}
