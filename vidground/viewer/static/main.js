// Renders the page that the URL fragment names.
import { showOverview } from "./overview.js";
import { createElement, createErrorMessage } from "./page.js";
import { getRoute, setPageName } from "./route.js";
import { showVideo } from "./video.js";

let navigation = new AbortController();

async function renderRoute() {
  navigation.abort();
  navigation = new AbortController();
  const { signal } = navigation;
  const route = getRoute();
  const main = document.querySelector("main");
  setPageName("");
  main.replaceChildren(createElement("p.hint", "Reading the store…"));
  try {
    await (route.video ? showVideo : showOverview)(main, route, signal);
  } catch (error) {
    if (!signal.aborted) main.replaceChildren(createErrorMessage(error, renderRoute));
  }
}

history.scrollRestoration = "manual"; // the browser would restore it before the page has content
addEventListener("hashchange", renderRoute);
renderRoute();
