"""The engine's two frame paths, its segments and its fallback, on each device."""

import numpy as np
import pytest

import vidground
from tests.support.edge_case_videos import X264, VideoGenerator
from vidground.pipeline.decoding.backends import decord
from vidground.pipeline.decoding.worker.client import DecoderProcess
from vidground.pipeline.extraction import engine, video_encoding

pytestmark = pytest.mark.usefixtures("fake_encoders")

ENCODERS = ["toy:frames=9,stride=0.3", "toy:frames=1,side=20"]


@pytest.fixture(params=["rgb", "yuv"], autouse=True)
def frame_path(request, monkeypatch, device):
    """A GPU's path is device-generic, so it also runs on the CPU."""
    if request.param == "rgb" and device.type == "cuda":
        pytest.skip("a GPU always converts in batches")
    for module in (engine, video_encoding):
        monkeypatch.setattr(module, "prefers_yuv", lambda _: request.param == "yuv")
    return request.param


@pytest.fixture
def decode_requests(monkeypatch):
    requests, decode = [], DecoderProcess.decode

    def record_request(process, request):
        requests.append((process, request))
        return decode(process, request)

    monkeypatch.setattr(DecoderProcess, "decode", record_request)
    return requests


@pytest.fixture
def extract_rows(tmp_path_factory, device):
    def extract(path, **options):
        store = tmp_path_factory.mktemp("store")
        report = vidground.extract(
            path, store=store, encoders=ENCODERS, device=str(device), **options
        )
        assert report.failed == {}
        store = vidground.open_store(store)
        rows = [store.read(encoder, path.stem).features.ravel() for encoder in ENCODERS]
        return np.concatenate(rows), store.entry(ENCODERS[0], path.stem).provenance["decoder"]

    return extract


def test_long_video_is_split_over_all_workers_with_identical_rows(
    tmp_path, extract_rows, decode_requests, frame_path
):
    source = ["-f", "lavfi", "-i", "testsrc2=size=160x96,eq=brightness=sin(n)/3:eval=frame"]
    VideoGenerator(tmp_path).run_ffmpeg(
        *source, "-t", 60, *X264.split(), path := tmp_path / "long.mp4"
    )
    expected, _ = extract_rows(path, workers=1, decoder="pyav")
    assert len(decode_requests) == 1
    decode_requests.clear()
    actual, backend = extract_rows(path, workers=3, decoder="pyav")
    assert (backend, actual.tolist()) == ("pyav", expected.tolist())
    lengths = [len(request.probe.segment) for _, request in decode_requests]
    assert (sum(lengths), max(lengths), min(lengths)) in {(1500, 250, 25), (1500, 250, 50)}
    assert len({process for process, _ in decode_requests}) == 3
    assert {request.prefer_yuv for _, request in decode_requests} == {frame_path == "yuv"}
    if decord.is_installed():
        actual, backend = extract_rows(path, workers=3, decoder="decord")
        assert backend == "decord"
        assert actual == pytest.approx(expected, abs=0.3)


@pytest.mark.parametrize("first_frame_count", [30, 50])  # inside a segment, and between two
@pytest.mark.parametrize(
    ("codec", "suffix", "sizes"),
    [("libx264", "mp4", ("160x96", "320x192")), ("libvpx-vp9", "webm", ("320x192", "160x96"))],
)
def test_change_of_frame_size_is_resized_once(
    tmp_path, extract_rows, frame_path, codec, suffix, sizes, first_frame_count
):
    generator, path = VideoGenerator(tmp_path), tmp_path / f"joined.{suffix}"
    for size, frame_count in zip(sizes, [first_frame_count, 25], strict=True):
        source = ["-f", "lavfi", "-i", f"testsrc2=size={size}", "-frames:v", frame_count]
        generator.run_ffmpeg(*source, "-c:v", codec, "-cpu-used", 8, tmp_path / f"{size}.{suffix}")
    (tmp_path / "list").write_text("".join(f"file {size}.{suffix}\n" for size in sizes))
    generator.run_ffmpeg("-f", "concat", "-i", tmp_path / "list", "-c", "copy", path)
    rows, _ = extract_rows(path, workers=1)
    frames = vidground.sample_frames(path, [0.5, 1.5, 2.5][:3], short_side=20)
    count = 3 if first_frame_count == 50 else 2
    assert rows[-3:][:count] == pytest.approx(frames.mean((1, 2, 3))[:count], abs=0.15)
    assert rows.tolist() == extract_rows(path, workers=1, decoder="pyav")[0].tolist()


def test_crash_in_one_segment_fails_only_its_video(tmp_path, monkeypatch, device):
    for name in "abc":
        VideoGenerator(tmp_path).run_ffmpeg(
            "-f",
            "lavfi",
            "-i",
            "testsrc2=size=64x64",
            "-t",
            30,
            *X264.split(),
            tmp_path / f"{name}.mp4",
        )
    decode = DecoderProcess.decode

    def crash_in_last_segment(process, request):
        if request.path.stem == "b" and request.probe.segment.ends_video:
            child = process.start()
            process.start = lambda: vars(process).pop("start") and child  # no restart, once
            child.kill()
        return decode(process, request)

    monkeypatch.setattr(DecoderProcess, "decode", crash_in_last_segment)
    options = {"workers": 3, "decoder": "pyav", "device": str(device)}
    report = vidground.extract(tmp_path, store=tmp_path / "store", encoders="toy", **options)
    assert (sorted(report.extracted), list(report.failed)) == (["a", "c"], ["b"])
    assert "crashed" in report.failed["b"]
    assert vidground.open_store(tmp_path / "store").video_ids("toy") == ["a", "c"]
