"""The viewer's response times: `python -m benchmarks.viewer STORE [SENTENCE]`."""

import subprocess
import sys
import time

import httpx

from benchmarks.harness import VIDGROUND


def measure_viewer(store: object, sentence: str | None = None) -> None:
    """Time the requests of the store page, and of the first video's page at 90% of its duration.

    With `sentence`, also time a store-wide search that loads the model, and two after it.
    """
    command = [*VIDGROUND, "view", "--store", str(store), "--port=0"]
    start_seconds = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        assert server.stdout
        url = httpx.URL(server.stdout.readline().decode().strip())
        client = httpx.Client(base_url=url.join("api"), timeout=120, trust_env=False)
        latencies = {"start": time.perf_counter() - start_seconds}

        def send_request(
            endpoint: str, label: str = "", **parameters: str | float
        ) -> httpx.Response:
            response = client.get(endpoint, params=parameters).raise_for_status()
            latencies[label or endpoint] = response.elapsed.total_seconds()
            return response

        try:
            client.get(url, follow_redirects=True)  # as a browser does, keeping any cookie
            video = send_request("store").json()["videos"][0]
            key, seek_seconds = video["key"], 0.9 * video["duration"]
            send_request("video", video=key)
            send_request("heatmap", video=key, set=video["sets"][0])
            if sentence:
                send_request("search", "first search", sentence=sentence)
                send_request("search", sentence=f"{sentence} again")
                send_request("search", "video search", sentence=sentence, video=key)
            segment_seconds = send_request("playback", video=key).json()["segment_seconds"]
            send_request("still", video=key, seconds=seek_seconds)
            send_request("segment", video=key, index=int(seek_seconds / segment_seconds))
        finally:
            server.terminate()
    print("  viewer:", ", ".join(f"{name} {seconds:.2f} s" for name, seconds in latencies.items()))


if __name__ == "__main__":
    measure_viewer(*sys.argv[1:])
