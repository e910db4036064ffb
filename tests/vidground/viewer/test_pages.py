"""The pages in Chromium. They are in one module so that they share one browser."""

import json
import re
import shutil
from urllib.parse import urlencode

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import color_model, edge_case_videos, s3_server
from tests.support.viewer import MARKUP, SCENES, TOKEN, serve_viewer
from vidground.grounding.evaluation.prediction_files import WINDOWS_KEY
from vidground.pipeline.features.feature_sets import create_feature_set
from vidground.storage.records import FeatureSet
from vidground.storage.store import open_store
from vidground.storage.transcripts import Cue, Transcript
from vidground.viewer.server import HOST, create_listener
from vidground.viewer.service import encode_video_key

READ_FRAME_COLOR = """() => {
    const context = new OffscreenCanvas(1, 1).getContext("2d");
    context.drawImage(document.querySelector("video"), 0, 0, 1, 1);
    return [...context.getImageData(0, 0, 1, 1).data].slice(0, 3);
}"""
RECORD_SEEKS = """
    addEventListener("seeking", ({ target }) => (window.seekSeconds = target.currentTime), true);
"""
# Plays at 4 times the speed, and returns the RMS level of each 4 ms of the video. Zeros, which the
# browser outputs while it buffers, are omitted.
RECORD_AUDIO_LEVELS = """async (video) => {
    const processor = `registerProcessor("recorder", class extends AudioWorkletProcessor {
        process([[samples]]) { this.port.postMessage(samples ?? []); return true; }
    })`;
    const context = new AudioContext({ sampleRate: 48000 });
    const blob = new Blob([processor], { type: "text/javascript" });
    await context.audioWorklet.addModule(URL.createObjectURL(blob));
    const [recorder, samples] = [new AudioWorkletNode(context, "recorder"), []];
    recorder.port.onmessage = ({ data }) => samples.push(...data.filter(Boolean));
    context.createMediaElementSource(video).connect(recorder).connect(context.destination);
    Object.assign(video, { preservesPitch: false, playbackRate: 4 }).play();
    await new Promise((resolve) => (video.onended = resolve));
    return Array.from({ length: Math.floor(samples.length / 48) }, (_, index) =>
        Math.hypot(...samples.slice(48 * index, 48 * (index + 1))) / Math.sqrt(48));
}"""

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser_page():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("the browser tests need chromium on the PATH")
    arguments = ["--disable-gpu", "--disable-quic", "--autoplay-policy=no-user-gesture-required"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program, args=arguments).new_page()
        page.add_init_script(RECORD_SEEKS)
        yield page


@pytest.fixture
def page(browser_page):
    """Thumbnails are blocked, since each starts an ffmpeg process."""
    browser_page.route("**/api/still?*", lambda route: route.abort())
    yield browser_page
    browser_page.unroute_all()
    errors, urls = browser_page.page_errors(), [request.url for request in browser_page.requests()]
    browser_page.goto("about:blank")
    assert not errors
    assert all(url.removeprefix("blob:").startswith(f"http://{HOST}:") for url in urls)


@pytest.fixture(scope="module")
def run(directory):
    return color_model.train_run(directory / "store", directory / "labels.json", directory / "r")


@pytest.fixture
def location(directory, tmp_path):
    """A copy of the store, which a test may change."""
    return shutil.copytree(directory / "store", tmp_path / "store")


def open_page(page, base_url, **route):
    page.goto(f"{base_url}/?token={TOKEN}#{urlencode(route)}")


def submit_search(page, sentence):
    page.get_by_role("searchbox").first.fill(sentence)
    page.keyboard.press("Enter")


def click_ruler(page, seconds, duration_seconds=42):
    ruler = page.locator(".ruler .track")
    ruler.click(position={"x": ruler.bounding_box()["width"] * seconds / duration_seconds, "y": 5})


def get_port(base_url):
    return int(base_url.rpartition(":")[2])


def wait_until_paused_at(page, seconds):
    page.locator("video").evaluate(
        """(video, seconds) => new Promise((resolve, reject) => {
            const isAtTarget = () => Math.abs(video.currentTime - seconds) < 0.19;
            setInterval(() => video.paused && !video.seeking && isAtTarget() && resolve(), 50);
            setTimeout(() => reject(new Error(`still at ${video.currentTime}`)), 30000);
        })""",
        seconds,
    )


def test_page_escapes_markup_in_ids_and_sentences(page, base_url):
    open_page(page, base_url)
    expect(page.locator(".failures td")).to_have_text(["bad", MARKUP, MARKUP])
    submit_search(page, f"red {MARKUP}")
    page.locator(".result", has_text=MARKUP).first.click()
    page.locator(".moments .best").wait_for()
    assert page.locator(".queries .bar").first.inner_text() == MARKUP
    assert page.title() == f"red {MARKUP} · {MARKUP} · vidground"
    assert page.locator("img[onerror]").count() == 0


@pytest.mark.parametrize("video_id", [MARKUP, "old", "images"])
def test_search_result_plays_and_timeline_seeks(page, base_url, video_id):
    page.route("**/api/still?*", lambda route: route.continue_(), times=1)
    open_page(page, base_url, video=encode_video_key(video_id), sentence="red")
    page.locator(".thumbnail img").first.wait_for()
    page.locator(".moments .best").click()
    wait_until_paused_at(page, 37)
    for seconds, color in [(2, "blue"), (35.5, "red"), (41, "green")]:
        click_ruler(page, seconds)
        wait_until_paused_at(page, seconds)
        frame_color = page.evaluate(READ_FRAME_COLOR)
        assert np.abs(np.subtract(frame_color, color_model.COLORS[color])).max() < 50
    assert page.locator(".heatmap img").evaluate("image => image.naturalWidth") == 42
    expect(page.locator(".class .label")).to_contain_text(["greenish", "bluish", "reddish"])
    page.locator(".top-classes", has_text="greenish 100%").wait_for()


def test_url_keeps_the_played_moment_and_the_seek_position(page, base_url):
    open_page(page, base_url, video=encode_video_key(MARKUP))
    submit_search(page, "red")
    expect(page).to_have_url(re.compile("&sentence=red&start=34&end=37$"))
    page.reload()
    wait_until_paused_at(page, 37)
    assert page.evaluate("seekSeconds") == 34
    click_ruler(page, 20)
    page.reload()
    wait_until_paused_at(page, 20)
    assert page.title() == f"red · {MARKUP} · vidground"


def test_stopped_and_suspended_servers_are_reported_with_a_retry(page, directory):
    with serve_viewer(directory / "store") as base_url:
        open_page(page, base_url, video="text", sentence="red")
        page.locator(".moments .best").wait_for()
    submit_search(page, "blue")
    error = page.locator(".results .error")
    expect(error).to_contain_text(re.compile("has stopped.*Start it again"))
    assert page.locator(".moments .bar, .curve canvas, .result").count() == 0
    # As with a suspended process, the kernel accepts connections and nothing answers them.
    with create_listener(get_port(base_url)):
        page.evaluate(
            """() => {
                const original = setTimeout;
                window.setTimeout = (callback, delay) => original(callback, delay / 20);
                window.restoreTimers = () => (window.setTimeout = original);
            }"""
        )
        error.get_by_role("button", name="Retry").click()
        expect(error).to_contain_text(re.compile("not responded for 8 s.*suspended.*`fg`"))
        page.evaluate("() => { restoreTimers(); }")
    with serve_viewer(directory / "store", port=get_port(base_url)):
        error.get_by_role("button", name="Retry").click()
        expect(page.locator(".result").first).to_contain_text("0:00.0 – 0:04.0")  # noqa: RUF001


def test_results_name_their_model_after_a_restart(page, directory, run):
    arguments = directory / "store", directory / "labels.json"
    with serve_viewer(*arguments) as base_url:
        open_page(page, base_url, video="old", sentence="red")
        expect(page.locator(".model")).to_contain_text("Zero-shot")
        expect(page.locator(".curve .label")).to_have_text("Similarity")
    with serve_viewer(*arguments, run, get_port(base_url)):
        page.locator(".queries .bar", has_text="something white").click()
        expect(page.locator(".model")).to_contain_text("dptmo")
        expect(page.locator(".curve .label")).to_have_text("Model score")
        maps = page.locator(".maps img")
        assert maps.evaluate("image => image.decode().then(() => image.naturalWidth)") == 1820
        submit_search(page, " ")
        expect(page.locator(".results .error")).to_contain_text("sentence is empty")
        assert page.locator(".moments .bar, .curve canvas, .maps img").count() == 0


@pytest.mark.parametrize(("failure_count", "needs_click"), [(1, False), (3, True)])
def test_failed_segment_requests_are_retried(page, base_url, failure_count, needs_click):
    page.route("**/api/segment?*", lambda route: route.abort(), times=failure_count)
    open_page(page, base_url, video="old", start=35, end=36)
    if needs_click:
        page.locator(".player").get_by_role("button", name="Retry").click()
    wait_until_paused_at(page, 36)
    assert page.locator(".player .error").count() == 0


def test_audio_stays_synchronized_across_transcoded_segments(browser_page, directory, tmp_path):
    """The browser's clock counts the played samples, so each beep must be at its source time."""
    path, duration_seconds = tmp_path / "beeps.avi", 22
    tone = "aevalsrc='sin(3000*t)*if(between(mod(t,2),1,1.2),0.8,0.05)':s=22050"
    edge_case_videos.VideoGenerator(tmp_path).run_ffmpeg(
        *["-f", "lavfi", "-i", "color=s=32x32:r=30000/1001", "-f", "lavfi", "-i", tone],
        *["-t", duration_seconds, "-c:v", "mpeg4", "-c:a", "pcm_s16le", path],
    )
    color_model.add_video(tmp_path / "store", "beeps", [("red", duration_seconds)], path)
    with (
        serve_viewer(tmp_path / "store") as base_url,
        browser_page.context.browser.new_page(bypass_csp=True) as page,  # to load the recorder
    ):
        page.route("**/api/still?*", lambda route: route.abort())
        open_page(page, base_url, video="beeps")
        page.wait_for_function("document.querySelector('video')?.readyState > 2")
        levels = np.array(page.locator("video").evaluate(RECORD_AUDIO_LEVELS))
    onset_seconds = 0.004 * np.flatnonzero(np.diff((levels > 0.2).astype(int)) == 1)
    assert levels[25:-25].min() > 0.015  # no dropout between segments
    assert onset_seconds == pytest.approx(np.arange(1, duration_seconds, 2), abs=0.01)


def test_playhead_moves_in_a_video_without_a_file(page, base_url):
    open_page(page, base_url, video=encode_video_key("caf\udce9"))
    expect(page.locator(".player .error")).to_contain_text("names no file")
    expect(page.locator(".top-classes")).to_have_text("bluish 100%")
    click_ruler(page, 35.5)
    expect(page.locator(".top-classes")).to_have_text("reddish 100%")


def test_damaged_forgotten_and_failed_videos_do_not_break_the_pages(page, location):
    store = color_model.add_video(location, "intact", [("white", 2), ("orange", 2)])
    set_id = store.get_feature_set("colour").id
    (location / set_id / "images" / "zarr.json").write_text("{")
    with serve_viewer(location) as base_url:
        open_page(page, base_url, sentence="orange")
        expect(page.locator(".warnings")).to_contain_text("images/zarr.json is damaged")
        expect(page.locator(".result").first).to_contain_text("intact")
        assert page.locator(".tile").count() == 5
        summary = page.locator(".search-status .hint")
        expect(summary).to_contain_text(re.compile(rf"\({set_id}\)Searched 5 of 7 videos$"))
        store.delete_videos(["intact"])
        submit_search(page, "orange")
        expect(summary).to_contain_text("Searched 4 of 6 videos")
        expect(page.locator(".result").first).not_to_contain_text("intact")
        for video_id, cause in [("bad", f"failed: {MARKUP}"), ("images", "verify --repair")]:
            open_page(page, base_url, video=video_id)
            expect(page.get_by_role("alert")).to_contain_text(cause)


def test_back_navigation_restores_the_filter_and_scroll_position(page, location):
    names = [f"makeup_tutorial_episode_{index:04}" for index in range(60)]
    for name in names:
        color_model.add_video(location, name, [("red", 1)])
    with serve_viewer(location) as base_url:
        open_page(page, base_url)
        id_filter = page.get_by_label("Filter by id")
        id_filter.fill("absent")
        expect(page.get_by_text("No video id contains “absent”.")).to_be_visible()
        id_filter.fill("makeup")
        page.get_by_role("button", name="Show more").click()
        tile = page.locator(".tile", has_text=names[55])
        assert tile.locator("strong").evaluate("name => name.scrollWidth <= name.clientWidth")
        tile.scroll_into_view_if_needed()
        expected_box = tile.bounding_box()
        tile.click()
        expect(page).to_have_title(f"{names[55]} · vidground")
        page.go_back()
        expect(id_filter).to_have_value("makeup")
        assert tile.bounding_box() == expected_box
        assert page.evaluate("scrollY") > 0


def test_zoomed_timeline_scrolls_freely_during_playback(page, base_url):
    open_page(page, base_url, video=encode_video_key(MARKUP), start=0, end=42)
    scroller, ruler = page.locator(".scroller"), page.locator(".ruler .track")
    width = ruler.bounding_box()["width"]
    for key in "+++-":
        page.keyboard.press(key)
    assert ruler.bounding_box()["width"] == pytest.approx(4 * width)
    start_seconds = page.locator("video").evaluate("video => video.currentTime")
    scroller.evaluate("scroller => { scroller.scrollLeft = 2500; }")
    page.locator("video").evaluate(
        """(video, seconds) => new Promise((resolve) => {
            video.ontimeupdate = () => video.currentTime > seconds && resolve();
        })""",
        start_seconds + 1.5,
    )
    assert scroller.evaluate("scroller => scroller.scrollLeft") == 2500
    page.get_by_role("searchbox").press_sequentially("a-b")
    assert ruler.bounding_box()["width"] == pytest.approx(4 * width)


def test_short_span_at_the_end_plays(page, base_url):
    open_page(page, base_url, video=encode_video_key(MARKUP), start=41.9, end=42)
    wait_until_paused_at(page, 42)
    assert 41 < page.evaluate("seekSeconds") < 41.5


def test_scores_have_enough_significant_digits_to_differ(page, base_url):
    open_page(page, base_url, video="absent")
    script = "async (scores) => (await import('./format.js')).formatScores(scores)"
    assert page.evaluate(script, [0.9, 0.00412, 0.00398]) == ["0.900", "0.00412", "0.00398"]
    assert page.evaluate(script, [0.0041234, 0.0041211]) == ["0.004123", "0.004121"]


def test_sentence_plays_where_it_is_said_and_the_transcript_follows(page, location, monkeypatch):
    text_set = create_feature_set(color_model.ColorTextEncoder())
    monkeypatch.setattr("vidground.grounding.search.speech.get_query_text_set", lambda _: text_set)
    feature_set = FeatureSet("transcript", "video", settings={"context": 0}, stride_seconds=1.0)
    store = open_store(location)
    store.add_feature_set(feature_set)
    cues = Cue(1, 3, "first"), Cue(30, 31, f"Greenbelt {MARKUP}"), Cue(31, 33, "last")
    transcript = Transcript(cues, "track")
    store.write(feature_set, "old", np.zeros((42, 3)), duration_seconds=42, transcript=transcript)
    transcript = Transcript(tuple(Cue(i / 10, (i + 1) / 10, f"w{i}") for i in range(420)), "track")
    store.write(feature_set, "text", np.zeros((42, 3)), duration_seconds=42, transcript=transcript)
    with serve_viewer(location) as base_url:
        open_page(page, base_url, video="text", start=40.05)
        page.locator(".transcript canvas").wait_for()
        for key in "++":
            page.keyboard.press(key)
        expect(page.locator(".transcript [aria-current]")).to_have_text(["w400"])
        assert page.locator(".transcript .bar").count() < 110
        open_page(page, base_url)
        page.locator(".tile").first.wait_for()
        submit_search(page, "greenbelt")
        result = page.locator(".result").first
        expect(result.locator(".tag, q")).to_have_text(["speech", cues[1].text])
        wait_until_paused_at(page, 31)
        assert page.evaluate("seekSeconds") == 30
        result.click()
        caption = page.locator(".caption .at-playhead")
        page.locator(".transcript .bar", has_text="Greenbelt").click()
        wait_until_paused_at(page, 31)
        page.locator("video").evaluate("video => video.play()")
        expect(caption).to_have_text("last")
        for seconds, texts in [(30.5, [cues[1].text]), (15, [])]:
            page.locator("video").evaluate("video => video.pause()")
            click_ruler(page, seconds)
            expect(page.locator(".transcript [aria-current]")).to_have_text(texts)
            expect(caption).to_have_text("".join(texts))
        page.get_by_label("Search in").select_option("Pictures")
        expect(result.locator(".tag, q")).to_have_text(["pictures"])


def test_truncated_sentence_is_reported(page, base_url, monkeypatch):
    monkeypatch.setattr(
        "vidground.grounding.search.searcher.is_truncated", lambda _, sentence: len(sentence) > 3
    )
    open_page(page, base_url, video="text", sentence="red and more")
    expect(page.locator(".search-warning")).to_contain_text("truncated")
    submit_search(page, "red")
    page.locator(".result").first.wait_for()
    assert page.locator(".search-warning").count() == 0


def test_worst_query_opens_with_its_predicted_spans(page, directory, tmp_path):
    windows = {
        "blue": [[0, 4, 0.9]],
        "white": [[4, 10, 0.9]],
        "red": [[-1, 3, 0.8], [34, 37, 0.1], [40, 99, 0.05]],
        "green": [[0, 5, 0.2]],
    }
    records = [
        {"qid": color, "vid": "old.avi", "query": f"Something {color}.", WINDOWS_KEY: spans}
        for color, spans in windows.items()
    ]
    path, labels = tmp_path / "predictions.json", directory / "labels.json"
    path.write_text(json.dumps(records))
    with serve_viewer(directory / "store", labels, predictions=path) as base_url:
        open_page(page, base_url)
        links = page.locator(".worst a")
        expect(links).to_have_text([f"something {c}" for c in ["red", "green", "white", "blue"]])
        expected_ious = ["IoU 0.00", "IoU 0.00", "IoU 0.20", "IoU 1.00"]
        expect(page.locator(".worst .tag")).to_have_text(expected_ious)
        summary = "mIoU 15.00 on 8 queries · 4 without a prediction"
        expect(page.locator(".worst .hint")).to_contain_text(summary)
        links.first.click()
        expect(page.locator(".bar[aria-current]")).to_have_text(["something red"] * 2)
        expect(page.locator(".ranked .bar")).to_have_text(["1", "2", "3"])
        assert page.locator(".predictions .miss").count() == 3
        boxes = [
            page.locator(f"{lane} .bar", has_text="something blue").bounding_box()
            for lane in [".queries", ".predictions"]
        ]
        assert len({(box["x"], box["width"]) for box in boxes}) == 1
        submit_search(page, "blue")
        expect(page.locator(".bar[aria-current], .ranked .bar")).to_have_count(0)


def test_store_on_s3_is_searched_and_played(page, directory, tmp_path, monkeypatch):
    if not shutil.which("weed"):
        pytest.skip(s3_server.SKIP_REASON)
    with s3_server.run_s3_server(tmp_path / "s3") as environment:
        s3_server.replace_aws_environment(monkeypatch, environment)
        location = f"s3://{s3_server.BUCKET}/viewer.zarr"
        color_model.add_video(location, "clip", SCENES, directory / "plain.mp4")
        with serve_viewer(location) as base_url:
            open_page(page, base_url)
            expect(page).to_have_title(f"{location} · vidground")
            submit_search(page, "red")
            wait_until_paused_at(page, 37)
            page.locator(".result").first.click()
            assert (
                page.locator(".heatmap img").evaluate(
                    "image => image.decode().then(() => image.naturalWidth)"
                )
                == 42
            )
