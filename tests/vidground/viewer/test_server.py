import httpx
import numpy as np
import pytest

from tests.support.viewer import MARKUP, TOKEN
from vidground.pipeline.errors import InputError
from vidground.viewer import timeline_data
from vidground.viewer.server import HOST, build_app, create_listener
from vidground.viewer.service import encode_video_key


@pytest.fixture(scope="module")
def client(base_url):
    with httpx.Client(base_url=base_url, trust_env=False, timeout=60) as client:
        client.get("/", params={"token": TOKEN}).raise_for_status()  # sets the cookie
        yield client


def test_overview_counts_coverage_and_failures(client):
    overview = client.get("/api/store").json()
    assert [(s["videos"], s["lacking"]) for s in overview["feature_sets"]] == [(5, 1)]
    failures = [(item["video_id"], item["path"], item["cause"]) for item in overview["failures"]]
    assert failures == [("bad", MARKUP, MARKUP)]
    assert {v["id"]: v["queries"] for v in overview["videos"] if v["queries"]} == {
        MARKUP: 4,
        "old": 4,
    }
    for video in overview["videos"]:
        assert client.get("/api/video", params={"video": video["key"]}).json()["id"] == video["id"]


def test_file_supports_range_requests(client, directory):
    response = client.get(
        "/api/file", params={"video": encode_video_key(MARKUP)}, headers={"Range": "bytes=4-99"}
    )
    assert (response.status_code, response.content) == (
        206,
        (directory / "plain.mp4").read_bytes()[4:100],
    )


@pytest.mark.parametrize("route", ["file", "still", "segment", "search", "maps", "heatmap"])
def test_routes_reject_videos_not_in_store(client, directory, route, monkeypatch):
    monkeypatch.chdir(directory)
    parameters = {"seconds": 0, "index": 0, "sentence": "red", "set": "colour"}
    for name in [directory / "plain.mp4", "plain.mp4", "../plain.mp4", "..", "%ff"]:
        assert client.get(f"/api/{route}", params={"video": name, **parameters}).status_code == 404


def test_non_video_file_is_not_served(client):
    response = client.get("/api/file", params={"video": "text"})
    assert response.status_code == 400
    assert "not in a known video format" in response.json()["detail"]


def test_server_rejects_untrusted_host_and_cross_site_requests(client):
    assert client.get(f"/?token={TOKEN}", headers={"Host": "localhost:9"}).status_code == 200
    assert client.get("/api/store", headers={"Origin": f"http://{HOST}:9"}).status_code == 403
    for path in ["/", "/api/store"]:
        assert client.get(path, headers={"Host": "localhost.example"}).status_code == 400
    assert client.get("/api/store", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
    assert "default-src 'self'" in client.get("/").headers["Content-Security-Policy"]
    assert client.get("/docs").status_code == client.get("/%2e%2e/server.py").status_code == 404


def test_every_route_requires_the_token(base_url):
    paths = [route.path for route in build_app(None, TOKEN).routes if route.path]
    assert {"/api/file", "/api/segment", "/api/still"} <= set(paths)
    cookie_name = f"vidground-token-{base_url.rpartition(':')[2]}"
    invalid_credentials = [
        {},
        *({"params": {"token": token}} for token in ["", TOKEN[:-1], TOKEN + "é"]),
        {"headers": {"Authorization": "token wrong", "Cookie": f"{cookie_name}=wrong"}},
    ]
    with httpx.Client(base_url=base_url, trust_env=False) as client:
        for path in [*paths, "/", "/main.js", "/absent"]:
            for credentials in invalid_credentials:
                response = client.get(path, **credentials)
                assert (response.status_code, "Set-Cookie" in response.headers) == (403, False)
                assert "URL that `vidground view` printed" in response.json()["detail"]
        assert client.get("/api/store", headers={"Authorization": f"token {TOKEN}"}).is_success
        cookie = client.get("/", params={"token": TOKEN}).headers["Set-Cookie"]
        assert cookie == f"{cookie_name}={TOKEN}; HttpOnly; Path=/; SameSite=strict"


def test_port_in_use_raises_input_error(base_url):
    with pytest.raises(InputError, match="--port"):
        create_listener(int(base_url.rpartition(":")[2]))


def test_class_tracks_align_with_rows(client):
    tracks = client.get("/api/classes", params={"video": "old", "set": "colour"}).json()["tracks"]
    [red] = [track["values"] for track in tracks if track["label"] == "reddish"]
    assert np.flatnonzero(np.array(red) > 0.9).tolist() == [34, 35, 36]


def test_long_videos_are_downsampled_into_equal_bins():
    assert timeline_data.downsample_rows(np.arange(3 * timeline_data.MAX_COLUMNS))[
        [0, 1, -1]
    ].tolist() == [1, 4, 12286]


def test_curve_keeps_the_significant_digits_of_small_scores():
    values = np.array([4.1234e-6, 4.2e-6], np.float32)
    assert timeline_data.downsample_and_round(values) == [4.123e-6, 4.2e-6]
