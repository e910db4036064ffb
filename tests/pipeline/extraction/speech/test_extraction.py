"""`whisper` and `transcript` through the engine, with a stub in place of speech recognition."""

from concurrent.futures import CancelledError
from contextlib import closing

import numpy as np
import pytest

from tests.pipeline.extraction.conftest import ReusableEngine
from tests.support import speech
from tests.support.fake_encoders import FakeEncoder, write_video
from tests.support.speech import run_ffmpeg, save_whisper, write_tone_video
from tests.support.tiny_models import save_model
from vidground.extractors.encoders.speech import TranscriptEncoder, Whisper
from vidground.pipeline.extraction.planning import plan_extraction
from vidground.pipeline.extraction.request import ExtractionRequest
from vidground.pipeline.extraction.runner import run_plan
from vidground.pipeline.extraction.speech import recognition
from vidground.pipeline.extraction.speech.recognition import pad_to_window
from vidground.pipeline.features.feature_sets import create_encoder_for_set, create_feature_set
from vidground.pipeline.features.text import TextFeatureProvider
from vidground.pipeline.features.transcripts import get_query_text_set
from vidground.storage.integrity import verify_store
from vidground.storage.store import open_store
from vidground.storage.transcripts import Cue, Transcript

SRT = "1\n00:00:01,000 --> 00:00:02,000\n<i>open</i> the\ndoor\n"


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    save_whisper(directory / "whisper")
    save_model("bert", directory / "bert")
    settings = {"weights": str(directory / "whisper"), "dtype": "float32"}
    text_settings = {"text_model": str(directory / "bert"), "context": 0}
    return {
        "toy": FakeEncoder(),
        "whisper": Whisper(**settings, stride=0.7),
        "transcript": TranscriptEncoder(**settings, **text_settings),
        "recognition": TranscriptEncoder(**settings, **text_settings, subtitles=False),
    }


@pytest.fixture(scope="module")
def engine(encoders, tmp_path_factory):
    request = ExtractionRequest(
        store=tmp_path_factory.mktemp("unused"), workers=1, device="cpu", precision="float32"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TranscriptEncoder, "build_network", lambda *_: speech.AmplitudeNetwork())
        patch.setattr(TranscriptEncoder, "load_generator", lambda *_: speech.AmplitudeGenerator())
        patch.setattr(recognition, "VoiceActivityDetector", lambda: speech.detect_loud_frames)
        engine = ReusableEngine(request, {create_feature_set(e): e for e in encoders.values()})
    with closing(engine):
        yield engine


@pytest.fixture
def extract(engine, encoders, tmp_path, fake_encoders):
    """Extract tmp_path/videos, and return the report and the store."""

    def run(*names):
        selected = [encoders[name] for name in names]
        request = ExtractionRequest.parse(
            videos=tmp_path / "videos", store=tmp_path / "store", encoders=selected
        )
        plan = plan_extraction(request)
        bound_engine = engine.bind_request(request, plan.encoders) if plan.jobs else None
        return run_plan(request, plan, progress=False, engine=bound_engine), open_store(
            request.store
        )

    return run


def test_recognized_cues_belong_to_their_video_and_time(extract, tmp_path):
    tones_by_id = {"a": [(2, 4, 0.3), (41, 43, 0.6)], "b": [(1, 2, 0.8)], "mute": []}
    for video_id, tones in tones_by_id.items():
        duration_seconds = tones[-1][1] + 2 if tones else 2
        write_tone_video(
            tmp_path / "videos" / f"{video_id}.mkv", duration_seconds, tones, "-c:a", "flac"
        )
    report, store = extract("transcript")
    assert report.ok
    for video_id, tones in tones_by_id.items():
        transcript, rows = store.read_transcript(video_id), store.read("transcript", video_id)
        assert transcript.source == "whisper"
        assert [cue.text for cue in transcript.cues] == [f"level {10 * t[2]:.0f}" for t in tones]
        times = [(cue.start_seconds, cue.end_seconds) for cue in transcript.cues]
        np.testing.assert_allclose(times, [tone[:2] for tone in tones], atol=0.05)
        is_spoken = [any(s < b and a < e for s, e in times) for a, b in rows.spans_seconds]
        np.testing.assert_allclose(np.linalg.norm(rows.features, axis=1), is_spoken, atol=1e-5)


def test_whisper_rows_follow_the_time_rule_across_windows(extract, encoders, tmp_path):
    write_tone_video(tmp_path / "videos" / "a.mkv", 33, [(28, 32, 0.5)], "-c:a", "pcm_f32le")
    _, store = extract("whisper")
    times = 29.4 + np.arange(round(3.6 * 16000)) / 16000  # the second window starts at row 42
    samples = (0.5 * (times <= 32 + 1e-9) * np.sin(2 * np.pi * 440 * times)).astype(np.float32)
    window = np.stack([pad_to_window(samples), pad_to_window(np.ones_like(samples))])
    expected = encoders["whisper"].load_network()(pad_to_window(samples).new_tensor(window[None]))
    rows = store.read("whisper", "a")
    assert len(rows.features) == 48 and rows.spans_seconds[-1] == pytest.approx([32.9, 33])
    np.testing.assert_allclose(rows.features[42:], expected[0, :6], atol=0.02)


def test_video_without_audio_is_silent(extract, tmp_path):
    write_video(tmp_path / "videos" / "none.mp4", 3)
    write_tone_video(tmp_path / "videos" / "zeros.mp4", 3, [])
    report, store = extract("whisper", "transcript")
    assert report.ok and store.read_transcript("none") == Transcript((), "none")
    for video_id in ("none", "zeros"):
        np.testing.assert_array_equal(store.read("whisper", video_id).features, np.zeros((5, 16)))
        np.testing.assert_array_equal(
            store.read("transcript", video_id).features, np.zeros((3, 32))
        )


@pytest.mark.parametrize("filename", ["a.mp4", "a.ts", "a.avi"])
def test_duration_equals_that_of_a_visual_set(extract, tmp_path, filename):
    write_tone_video(tmp_path / "videos" / filename, 2.1, [(0, 2, 0.5)])
    extract("whisper")
    _, store = extract("toy")
    assert store.entry("whisper", "a").duration_seconds == store.entry("toy", "a").duration_seconds


@pytest.mark.parametrize(("suffix", "codec"), [("mp4", "mov_text"), ("mkv", "ass"), ("mkv", "srt")])
def test_track_is_read_on_the_files_clock(extract, tmp_path, suffix, codec):
    source = write_tone_video(tmp_path / "source.mp4", 3, [(0.5, 1.5, 0.3)])
    (tmp_path / "forced.srt").write_text(SRT.replace("door", "sign"))
    (tmp_path / "full.srt").write_text(SRT)
    inputs = ["-i", source, "-i", tmp_path / "forced.srt", "-i", tmp_path / "full.srt"]
    options = f"-map 0 -map 1 -map 2 -c copy -c:s {codec} -disposition:s:0 default+forced"
    options += " -output_ts_offset 10" * (suffix == "mkv")
    (tmp_path / "videos").mkdir()
    run_ffmpeg(*inputs, *options.split(), tmp_path / "videos" / f"a.{suffix}")
    _, store = extract("transcript", "recognition")
    expected = Transcript((Cue(1, 2, "open the door"),), "track")
    assert store.read_transcript("a", "transcript:subtitles=true") == expected
    assert store.read_transcript("a", "transcript:subtitles=false").text == "level 3"


def test_rows_are_comparable_with_a_query(extract, encoders, tmp_path):
    write_video(tmp_path / "videos" / "a.mp4", 3).with_suffix(".srt").write_text(SRT)
    _, store = extract("transcript")
    feature_set = store.get_feature_set("transcript")
    provider = TextFeatureProvider(store, get_query_text_set(feature_set), "cpu")
    query = provider.get_features(["open the door"])[0].pooled
    cosines = store.read(feature_set, "a").features @ query / np.linalg.norm(query)
    np.testing.assert_allclose(cosines, [0, 1, 0], atol=2e-3)
    assert create_encoder_for_set(feature_set) == encoders["transcript"]


def test_sidecar_changes_replace_only_the_transcript(extract, tmp_path):
    video = write_tone_video(tmp_path / "videos" / "a.mp4", 3, [(1, 2, 0.3)])
    sidecar = video.with_name("a.en.srt")
    _, store = extract("toy", "transcript")
    visual_path = next((tmp_path / "store").glob("toy-*/a/zarr.json"))
    visual_stat = visual_path.stat()
    for text, expected_ids, expected_text in [
        (SRT, ["a"], "open the door"),
        (SRT, [], "open the door"),
        ("", ["a"], "level 3"),
        ("", [], "level 3"),
        (SRT.replace("door", "sandwich"), ["a"], "open the sandwich"),
    ]:
        sidecar.write_text(text)
        assert extract("toy", "transcript")[0].extracted == expected_ids
        assert store.read_transcript("a").text == expected_text
    sidecar.unlink()
    assert extract()[0].extracted == [] and store.read_transcript("a").source == "sidecar"
    assert visual_path.stat().st_mtime_ns == visual_stat.st_mtime_ns
    report = verify_store(store, litter_age_seconds=0)
    assert (report.damaged, report.orphaned_files) == ({}, [])


def test_malformed_sidecar_fails_only_the_transcript(extract, tmp_path):
    sidecar = write_video(tmp_path / "videos" / "a.mp4", 3).with_suffix(".srt")
    sidecar.write_text(SRT)
    extract("transcript")
    sidecar.write_text("<html>")
    report, store = extract("toy", "whisper", "transcript")
    assert "a.srt is not a SubRip" in report.failed["a"]
    assert store.get_video_record("a").failed_sets == [store.get_feature_set("transcript").id]
    assert store.video_ids("toy") == store.video_ids("whisper") == ["a"]
    assert store.read_transcript("a").text == "open the door"
    sidecar.write_text(SRT)
    assert extract("toy", "transcript")[0].ok and store.get_video_record("a").failure is None


def test_stopping_cancels_a_running_batch(engine, encoders, monkeypatch):
    recognizer = engine._speech_models[create_feature_set(encoders["transcript"])].recognizer
    monkeypatch.setattr(engine._stopping, "is_set", iter([False, True]).__next__)
    with pytest.raises(CancelledError):
        recognizer.encode_windows([(np.ones(16000, np.float32), None)])
