"""A viewer that runs in a thread, and a store of solid-color videos for it."""

import json
import threading
from contextlib import contextmanager

from PIL import Image

from tests.support import color_model, edge_case_videos
from vidground.grounding.search.searcher import Search
from vidground.storage.records import VideoRecord
from vidground.viewer.query_index import QueryIndex
from vidground.viewer.server import HOST, create_listener, create_server
from vidground.viewer.service import ViewerService, open_tolerant_store

TOKEN = "test-token"
SCENES = [("blue", 4), ("white", 30), ("red", 3), ("green", 5)]
MARKUP = '<img src=x onerror="document.title=1">&amp; 100%41#'


def create_store(directory):
    """Write `store`, its videos and `labels.json` to `directory`."""
    location = directory / "store"
    (directory / "images").mkdir()
    for frame_index, pixels in enumerate(color_model.generate_frames(SCENES)):
        Image.fromarray(pixels).save(directory / "images" / f"{frame_index}.bmp")
    plain_video = color_model.write_video(directory / "plain.mp4", SCENES)
    color_model.add_video(location, MARKUP, SCENES, plain_video)
    with_audio = [*edge_case_videos.SILENCE, "-shortest", "-c:v", "mpeg4", "-c:a", "pcm_u8"]
    edge_case_videos.VideoGenerator(directory).run_ffmpeg(
        "-i", plain_video, *with_audio, directory / "old.avi"
    )
    color_model.add_video(location, "old", SCENES, directory / "old.avi")
    color_model.add_video(location, "images", SCENES, directory / "images", color_model.FPS)
    (directory / "secret.txt").write_text("secret")
    color_model.add_video(location, "text", SCENES, directory / "secret.txt")
    store = color_model.add_video(location, "caf\udce9", SCENES)
    sets = [store.get_feature_set("colour").id]
    store.write_video_record(VideoRecord("bad", MARKUP, None, None, 0, None, MARKUP, sets))
    labels = color_model.build_annotations({MARKUP: SCENES, "old": SCENES})
    labels[MARKUP]["sentences"][0] = MARKUP
    (directory / "labels.json").write_text(json.dumps(labels))


@contextmanager
def serve_viewer(location, labels=None, run=None, port=0, predictions=None):
    """Yield the base URL."""
    search = Search(open_tolerant_store(location), run=run, skip_damaged=True)
    server = create_server(ViewerService(search, QueryIndex(labels, predictions)), TOKEN)
    with create_listener(port) as listener:
        base_url = f"http://{HOST}:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield base_url
        finally:
            server.should_exit = True
            thread.join()
