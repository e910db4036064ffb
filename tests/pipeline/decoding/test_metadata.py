"""Tags that are not UTF-8, as older tools write them, must not stop a video from opening."""

import av
import numpy as np
import pytest

import vidground
from tests.support.edge_case_videos import HEIGHT, WIDTH, read_frame_index, render_frame

FRAME_RATE, FRAME_COUNT = 25, 10
PLACEHOLDER = "PLACEHOLDER"
# Latin-1, bytes that UTF-8 never uses, and a truncated sequence. As long as PLACEHOLDER, so that
# the container's size fields stay valid.
INVALID_UTF8 = b"caf\xe9 \xff\xfe\x80 \xe2\x82"


def write_video(path, tag_location, tag):
    with av.open(str(path), "w") as container:
        streams = {
            "video_stream": container.add_stream("mpeg4", rate=FRAME_RATE),
            "audio_stream": container.add_stream("aac", rate=48000, layout="mono"),
        }
        video, audio = streams.values()
        video.codec_context.width, video.codec_context.height = WIDTH, HEIGHT
        streams.get(tag_location, container).metadata.update(tag)
        for index in range(FRAME_COUNT):
            pixels = np.frombuffer(render_frame(index), np.uint8).reshape(HEIGHT, WIDTH, 3)
            container.mux(video.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        samples = np.zeros((1, 48000 * FRAME_COUNT // FRAME_RATE), np.float32)
        silence = av.AudioFrame.from_ndarray(samples, format="fltp", layout="mono")
        silence.sample_rate = 48000
        container.mux([*audio.encode(silence), *audio.encode(), *video.encode()])


@pytest.mark.parametrize("tag_location", ["container", "video_stream", "audio_stream"])
@pytest.mark.parametrize(
    ("suffix", "tag"),
    [
        (".mp4", {"title": PLACEHOLDER, "handler_name": PLACEHOLDER}),
        (".avi", {"title": PLACEHOLDER}),
        (".mkv", {"title": PLACEHOLDER}),
        (".mkv", {PLACEHOLDER: "value"}),
    ],
    ids=["mp4", "avi", "mkv", "mkv-key"],
)
def test_invalid_utf8_metadata_does_not_change_frames(tmp_path, suffix, tag, tag_location):
    valid_path, invalid_path = tmp_path / f"valid{suffix}", tmp_path / f"invalid{suffix}"
    write_video(valid_path, tag_location, tag)
    data = valid_path.read_bytes()
    assert PLACEHOLDER.encode() in data
    invalid_path.write_bytes(data.replace(PLACEHOLDER.encode(), INVALID_UTF8))
    times_seconds = (np.arange(FRAME_COUNT) + 0.5) / FRAME_RATE

    frames = vidground.sample_frames(invalid_path, times_seconds)

    assert [read_frame_index(frame) for frame in frames] == list(range(FRAME_COUNT))
    np.testing.assert_array_equal(frames, vidground.sample_frames(valid_path, times_seconds))
