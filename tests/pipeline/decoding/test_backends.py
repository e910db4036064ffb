import sys
import time
from contextlib import closing

import numpy as np
import psutil
import pytest
from PIL import Image

import vidground
from tests.support import edge_case_videos
from tests.support.decoding import describe_mismatch
from tests.support.edge_case_videos import VideoGenerator, read_frame_index
from vidground.extractors.sampling import Window
from vidground.pipeline.decoding.backends import decord
from vidground.pipeline.decoding.backends.base import DecodeRequest
from vidground.pipeline.decoding.reader import select_software_backend
from vidground.pipeline.decoding.worker.client import DecoderProcess
from vidground.pipeline.decoding.worker.messages import FrameBatch
from vidground.pipeline.errors import DecoderCrashError, InputError, VideoError

needs_decord = pytest.mark.skipif(not decord.is_installed(), reason="decord has no wheel here")


def compute_mean_error(actual, expected, axis=None):
    return np.abs(np.subtract(actual, expected, dtype=int)).mean(axis)


def list_valid_names(edge_cases):
    return [name for name, expected in edge_cases[1].items() if not expected["is_invalid"]]


def write_blank_video(path, frame_count, keyframe_interval, size="1280x720"):
    source = ["-f", "lavfi", "-i", f"color=size={size}", "-frames:v", frame_count]
    codec = ["-c:v", "libx264", "-preset", "ultrafast", "-g", keyframe_interval]
    VideoGenerator(path.parent).run_ffmpeg(*source, *codec, path)
    return path


def start_decord(process, path, stride):
    probe = process.probe_video(path, None)
    return process.decode(DecodeRequest(path, None, probe, "decord", (Window(1, 1, stride),)))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"thread_count": 4},
        {"mode": "split", "prefer_yuv": True},
        {"mode": "split", "decoder": "auto"},
    ],
    ids=["sequential", "threaded", "yuv-segments", "decord-segments"],
)
def test_every_edge_case_is_decoded_correctly_or_rejected(edge_cases, decoder, options):
    directory, expected_by_name = edge_cases
    mismatches = {}
    for name, expected in expected_by_name.items():
        try:
            video = decoder.decode(directory / name, **options)
        except VideoError as error:
            # After these errors of decord's, the engine falls back to PyAV.
            is_expected = expected["is_invalid"] or str(error).startswith("decord")
            if not is_expected or isinstance(error, DecoderCrashError):
                mismatches[name] = f"rejected: {error}"
        else:
            if expected["is_invalid"]:
                mismatches[name] = "accepted"
            elif mismatch := describe_mismatch(expected, video.frames, video.duration_seconds):
                mismatches[name] = mismatch
    assert mismatches == {}


def test_yuv_segments_give_the_pixels_of_a_sequential_rgb_pass(edge_cases, decoder):
    split_names, yuv_names = set(), set()
    for name in list_valid_names(edge_cases):
        path = edge_cases[0] / name
        expected = decoder.decode(path, stride=0.23)  # which leaves disposable frames undecoded
        split = decoder.decode(path, stride=0.23, mode="split")
        assert np.array_equal(split.frames, expected.frames), name
        assert split.duration_seconds == pytest.approx(expected.duration_seconds, abs=1e-9), name
        yuv = decoder.decode(path, stride=0.23, mode="split", prefer_yuv=True)
        assert np.abs(np.subtract(yuv.frames, expected.frames, dtype=int)).max() <= 2, name
        split_names |= {name} if split.segment_count > 1 else set()
        yuv_names |= {name} if yuv.pixel_formats == {"yuv420p"} else set()
    assert {
        "h264_bframes.mp4",
        "h264.mkv",
        "h264_fragmented.mp4",
        "vp9.webm",
        "av1.mp4",
    } <= split_names
    assert split_names.isdisjoint({"h264_open_gop.mp4", "cut_edit_list.mp4", "h264.ts"})
    assert {
        "bt709.mp4",
        "full_range.webm",
        "rotated_90.mov",
        "left_crop.mp4",
        "h264.ts",
    } <= yuv_names
    assert yuv_names.isdisjoint({"hevc_10bit.mp4", "odd_size.webm", "h264_444.mp4"})


def test_segment_does_not_start_where_it_would_miss_inline_parameter_sets(tmp_path, decoder):
    generator = VideoGenerator(tmp_path)
    for name, entropy_coder in (("a", "cabac"), ("b", "cavlc")):
        generator.encode_video(
            tmp_path / f"{name}.mp4", f"{edge_case_videos.X264} -coder {entropy_coder}"
        )
    (tmp_path / "list").write_text("file a.mp4\nfile b.mp4\n")
    generator.run_ffmpeg(
        "-f", "concat", "-i", tmp_path / "list", "-c", "copy", tmp_path / "joined.mp4"
    )
    # Keep the SPS and PPS only in the packet where they change.
    strip = ["-bsf:v", "filter_units=remove_types=7|8"]
    generator.run_ffmpeg(
        "-i", tmp_path / "joined.mp4", "-c", "copy", *strip, tmp_path / "stripped.mp4"
    )
    path = edge_case_videos.splice_packet(tmp_path / "stripped.mp4", tmp_path / "joined.mp4", 100)
    assert decoder.process.probe_video(path, None).segment.entry_points.tolist() == [
        25,
        50,
        75,
        100,
    ]
    frames = decoder.decode(path, stride=0.04, mode="split").frames
    assert [read_frame_index(frame) for frame in frames] == 2 * list(range(100))


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("zero_bytes.mp4", "empty"),
        ("html_error.mp4", "web page"),
        ("audio_with_cover.mp4", "no video stream"),
        ("half_no_moov.mp4", "unfinished download"),
        ("half_faststart.mp4", "truncated"),
        ("last_frames_lost.mp4", "truncated"),
        ("half.webm", "truncated"),
        ("damaged_frame.mp4", "damaged at 2.00 s"),
        ("too_wide.mp4", "8192 pixels"),
        ("too_long.mkv", "limit is 24"),
    ],
)
def test_rejection_names_its_reason(edge_cases, decoder, name, reason):
    with pytest.raises(VideoError, match=reason):
        decoder.decode(edge_cases[0] / name, mode="whole")


@needs_decord
def test_auto_selects_decord_only_where_it_matches_pyav(edge_cases, decoder):
    decord_names = set()
    fails_while_decoding = {"resolution_change.mkv", "width_48.mp4"}
    for name in set(list_valid_names(edge_cases)) - fails_while_decoding:
        path = edge_cases[0] / name
        video = decoder.decode(path, "auto", stride=0.7)
        if video.backend == "decord":
            decord_names.add(name)
            expected = decoder.decode(path, stride=0.7)
            assert video.duration_seconds == pytest.approx(expected.duration_seconds), name
            assert compute_mean_error(video.frames, expected.frames) < 1, name
        else:
            with pytest.raises(VideoError, match="decord is unsafe"):
                decoder.decode(path, "decord")
    assert {"h264_bframes.mp4", "h264.mkv", "vp9.webm", "bt709.mp4", "vfr.mp4"} <= decord_names
    assert "full_range.mp4" in decord_names  # FFmpeg's warning about its pixel format is harmless


@needs_decord
def test_decord_does_not_decode_far_ahead_of_a_stalled_client(tmp_path):
    path = write_blank_video(tmp_path / "long.mp4", 1000, keyframe_interval=50)  # 2.8 GB as RGB
    with closing(DecoderProcess(timeout_seconds=60)) as process:
        child = psutil.Process(process.start().pid)
        events = start_decord(process, path, stride=0.04)
        initial_bytes = child.memory_info().rss
        assert any(isinstance(event, FrameBatch) for event in events)
        cpu_times = None
        while cpu_times != (cpu_times := child.cpu_times()):
            time.sleep(0.3)
        assert child.memory_info().rss - initial_bytes < decord.MAX_READ_AHEAD_BYTES


@needs_decord
def test_decord_frees_the_segments_that_it_has_decoded(tmp_path):
    source = ["-f", "lavfi", "-i", "color=gray:size=256x144,noise=alls=99:allf=t", "-t", 80]
    codec = ["-c:v", "libx264", "-preset", "ultrafast", "-qp", 10, "-g", 50]
    VideoGenerator(tmp_path).run_ffmpeg(*source, *codec, path := tmp_path / "noise.mp4")
    with closing(DecoderProcess(timeout_seconds=60)) as process:
        child = psutil.Process(process.start().pid)
        events = start_decord(process, path, stride=0.1)
        resident = [child.memory_info().rss for event in events if isinstance(event, FrameBatch)]
    assert resident[-1] - resident[5] < path.stat().st_size / 3


@needs_decord
def test_sparse_keyframes_select_pyav_unless_decord_is_explicit(tmp_path, decoder):
    path = write_blank_video(tmp_path / "sparse.mp4", 200, keyframe_interval=1000)
    backends = [decoder.decode(path, name, stride=8).backend for name in ("auto", "decord")]
    assert backends == ["pyav", "decord"]
    path = write_blank_video(tmp_path / "sparser.mp4", 1600, keyframe_interval=2000)
    with pytest.raises(VideoError, match="keyframes so far apart"):
        select_software_backend(decoder.process.probe_video(path, None), "decord", False)


def test_decoder_process_does_not_load_torch(edge_cases, decoder):
    decoder.decode(edge_cases[0] / "h264_bframes.mp4", "auto")
    decoder.decode(edge_cases[0] / "anamorphic.mp4", prefer_yuv=True)
    libraries = [
        region.path for region in psutil.Process(decoder.process.start().pid).memory_maps()
    ]
    assert any("libavcodec" in path for path in libraries)
    assert not any("libtorch" in path for path in libraries)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has memfd_create")
def test_frames_are_passed_in_alternating_shared_memory_slots(edge_cases, decoder):
    path = edge_cases[0] / "h264_bframes.mp4"
    probe = decoder.process.probe_video(path, None)
    events = decoder.process.decode(DecodeRequest(path, None, probe, "pyav", (Window(1, 1, 0.04),)))
    batches = [(e.slot_index, len(e.pixels)) for e in events if isinstance(e, FrameBatch)]
    assert batches == [(0, 32), (1, 32), (0, 32), (1, 4)]


def test_frame_larger_than_a_shared_memory_slot_is_decoded(tmp_path, decoder):
    path = write_blank_video(tmp_path / "large.mp4", 3, keyframe_interval=3, size="4400x2600")
    frames = decoder.decode(path, stride=0.04).frames
    assert [(frame.shape, frame.max()) for frame in frames] == [((2600, 4400, 3), 0)] * 3


def test_real_videos_have_the_expected_size_and_duration(shared_data, decoder):
    expected = {
        "asl_book.mkv": ((480, 640), 3.633),
        "nasa_13013.mp4": ((180, 320), 13.0),
        "no_duration.webm": ((720, 1280), 4.938),
    }
    for name, (size, seconds) in expected.items():
        video = decoder.decode(shared_data / "videos" / name, "auto", stride=1, mode="split")
        assert (video.frames[0].shape[:2], video.duration_seconds) == (size, pytest.approx(seconds))
        sampled = vidground.sample_frames(shared_data / "videos" / name, [0.5, 1.5])
        assert compute_mean_error(video.frames[:2], sampled) < 1


def test_sample_frames_accepts_times_in_any_order(edge_cases):
    path = edge_cases[0] / "rotated_90.mov"
    frames = vidground.sample_frames(path, [2.0, -1, 0.0385, 0.039, 99, 2.0, 1.99])
    assert (frames.shape, frames.dtype) == ((7, 144, 256, 3), np.uint8)
    assert [read_frame_index(frame) for frame in frames] == [50, 0, 0, 1, 99, 50, 49]
    with pytest.raises(InputError, match="finite"):
        vidground.sample_frames(path, [float("nan")])
    with pytest.raises(VideoError, match=r"absent\.mp4.*No such file"):
        vidground.sample_frames(edge_cases[0] / "absent.mp4", [0])


def test_image_sequence_is_read_in_numeric_order(tmp_path, decoder):
    size = edge_case_videos.WIDTH, edge_case_videos.HEIGHT
    for index in range(12):
        image = Image.frombytes("RGB", size, edge_case_videos.render_frame(index))
        image.save(tmp_path / f"take2_{index + 1}.jpg")
    (tmp_path / "._take2_1.jpg").write_text("a macOS resource fork")
    video = decoder.decode(tmp_path, stride=0.25, frame_rate=4)
    assert (video.duration_seconds, list(map(read_frame_index, video.frames))) == (
        3,
        list(range(12)),
    )
    (tmp_path / "take2_7.jpg").write_bytes(b"")
    with pytest.raises(VideoError, match=r"take2_7\.jpg is damaged"):
        decoder.decode(tmp_path, frame_rate=4)
    (tmp_path / "take2_7.jpg").unlink()
    with pytest.raises(VideoError, match=r"missing between take2_6\.jpg and take2_8\.jpg"):
        decoder.decode(tmp_path, frame_rate=4)
