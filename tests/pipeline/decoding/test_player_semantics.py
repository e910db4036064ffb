"""Times, streams, crops and brightness are those that a player shows."""

from pathlib import Path

import av
import numpy as np
import pytest

import vidground
from tests.support.edge_case_videos import VideoGenerator

BLACK_THEN_WHITE = "color=black:s=64x48:r=10:d=3,drawbox=c=white:t=fill:enable='gte(t,1)'"
CODECS_BY_SUFFIX = {
    "mp4": "-c:v libx264 -c:a aac",
    "mkv": "-c:v libx264 -c:a flac",
    "webm": "-c:v libvpx-vp9 -c:a libopus",
    "ts": "-c:v libx264 -c:a aac",
    "flv": "-c:v libx264 -c:a aac",
    "nut": "-c:v mpeg4 -c:a pcm_s16le",
}


def run_ffmpeg(path, *arguments):
    VideoGenerator(path.parent).run_ffmpeg(*arguments, path)
    return path


@pytest.mark.parametrize("suffix", CODECS_BY_SUFFIX)
@pytest.mark.parametrize(
    ("video_delay", "audio_seconds", "expected_lead", "expected_duration"),
    [(2, 5, 2, 5), (0, 6, 0, 6), (2, 7, 2, 7), (0.3, 3.6, 0, 3), (2, 1, 2, 5)],
)
def test_audio_beyond_the_tolerance_moves_the_start_and_end(
    tmp_path, decoder, suffix, video_delay, audio_seconds, expected_lead, expected_duration
):
    video = ["-itsoffset", video_delay, "-f", "lavfi", "-i", BLACK_THEN_WHITE]
    audio = ["-f", "lavfi", "-i", f"sine=d={audio_seconds}:r=48000"]
    options = ["-fps_mode", "passthrough", "-g", 10, *CODECS_BY_SUFFIX[suffix].split()]
    path = run_ffmpeg(tmp_path / f"a.{suffix}", *video, *audio, *options)
    for mode in ("sequential", "split"):
        decoded = decoder.decode(path, stride=0.5, mode=mode)
        assert decoded.duration_seconds == pytest.approx(expected_duration, abs=0.11)
        is_white = [frame.mean() > 128 for frame in decoded.frames[: 2 * expected_duration]]
        assert is_white == [row / 2 >= expected_lead + 1 for row in range(2 * expected_duration)]
    probe = decoder.process.probe_video(path, None)
    assert probe.min_decoding_revision == (1 if expected_duration == 3 else 2)
    header_seconds = decoder.process.read_header_seconds(path, None)
    assert header_seconds == pytest.approx(expected_duration, abs=0.9)


@pytest.mark.parametrize("suffix", ["mkv", "mp4", "mov"])
@pytest.mark.parametrize("default_index", [0, 1])
def test_thumbnail_track_is_not_selected(tmp_path, decoder, suffix, default_index):
    inputs = [
        "-f",
        "lavfi",
        "-i",
        "color=red:s=320x240:r=10:d=0.1",
        "-f",
        "lavfi",
        "-i",
        BLACK_THEN_WHITE,
    ]
    dispositions = [
        f"-disposition:v:{default_index}",
        "default",
        f"-disposition:v:{1 - default_index}",
        0,
    ]
    options = ["-map", 0, "-map", 1, "-c:v:0", "mjpeg", "-c:v:1", "libx264", *dispositions]
    decoded = decoder.decode(run_ffmpeg(tmp_path / f"a.{suffix}", *inputs, *options), stride=1)
    assert (decoded.duration_seconds, decoded.frames[0].shape) == (pytest.approx(3), (48, 64, 3))


def test_default_stream_is_selected_among_full_length_streams(tmp_path):
    inputs = ["-f", "lavfi", "-i", "color=red:s=32x32:d=3", "-f", "lavfi", "-i", BLACK_THEN_WHITE]
    options = ["-map", 0, "-map", 1, "-disposition:v:0", 0, "-disposition:v:1", "default"]
    path = run_ffmpeg(tmp_path / "a.mkv", *inputs, *options)
    assert vidground.sample_frames(path, [0]).shape == (1, 48, 64, 3)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_container_crop_is_applied(tmp_path, decoder, suffix):
    source = Path(__file__).with_name("container_crop.mp4")
    path = run_ffmpeg(tmp_path / f"a.{suffix}", "-i", source, "-c", "copy")
    with av.open(path) as container:
        expected = next(container.decode(video=0)).to_ndarray(format="rgb24")[:, :64]
    for options in ({}, {"decoder": "auto", "mode": "split"}, {"prefer_yuv": True}):
        frame = decoder.decode(path, **options).frames[0]
        assert np.abs(frame - expected.astype(int)).max() <= 1


def test_hdr_brightness_does_not_depend_on_mastering_metadata(tmp_path):
    reference_white = (
        "color=0x949494:s=64x64:d=0.1,scale=out_color_matrix=bt2020,format=yuv420p10le"
    )
    tags = "setparams=colorspace=bt2020nc:color_primaries=bt2020:color_trc=smpte2084"
    primaries = "G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)"
    means = []
    for nits in (0, 4000):
        metadata = f":master-display={primaries}L({nits}0000,1):max-cll={nits},400" if nits else ""
        codec = ["-c:v", "libx265", "-x265-params", f"log-level=0{metadata}"]
        source = ["-f", "lavfi", "-i", f"{reference_white},{tags}"]
        path = run_ffmpeg(tmp_path / f"{nits}.mp4", *source, *codec)
        means.append(vidground.sample_frames(path, [0]).mean())
    assert min(means) == max(means) > 170


@pytest.mark.parametrize("change_seconds", [1, 2.9])  # repeats at the end, or only before it
def test_empty_theora_packets_repeat_a_frame(tmp_path, decoder, change_seconds):
    source = BLACK_THEN_WHITE.replace("gte(t,1)", f"gte(t,{change_seconds})")
    path = run_ffmpeg(
        tmp_path / "a.ogv", "-f", "lavfi", "-i", source, "-c:v", "libtheora", "-q:v", 8
    )
    decoded = decoder.decode(path, stride=0.1)
    assert decoded.duration_seconds == pytest.approx(3)
    assert sum(frame.mean() < 128 for frame in decoded.frames) == round(10 * change_seconds)
