import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vidground.pipeline.decoding.subtitles import normalize_cues
from vidground.pipeline.errors import VideoError
from vidground.pipeline.videos import sidecars
from vidground.pipeline.videos.sidecars import Sidecar, find_sidecar, parse_sidecar
from vidground.storage.records import FeatureSet

SRT = """1
00:00:01,000 --> 00:00:02,500
<i>Crème brûlée</i> needs
{\\an8}eggs &amp; cream

2
00:00:03,000 --> 00:00:04,000
\x1b[32m350\x1b[0m\x00

3
00:00:04,000 --> 00:00:05,000
♪ [Music] ♪
"""
VTT = """WEBVTT

STYLE
::cue { color: red }

intro
00:01.000 --> 00:02.500 line:0
<v Ann>Crème brûlée needs</v>
eggs &amp;&nbsp;cream

NOTE not spoken

2
00:03.000 --> 00:04.000
350
"""
EXPECTED_CUES = [(1, 2.5, "Crème brûlée needs eggs & cream"), (3, 4, "350")]
# As yt-dlp saves YouTube's automatic captions. _ stands for a line with one space.
ROLLING_VTT = """WEBVTT
Kind: captions
Language: en

00:00:00.160 --> 00:00:02.000 align:start position:0%
_
first<00:00:00.960><c> whisk</c><00:00:01.520><c> it</c>

00:00:02.000 --> 00:00:02.010 align:start position:0%
first whisk it
_

00:00:02.010 --> 00:00:04.000 align:start position:0%
first whisk it
and<00:00:02.500><c> again</c>

00:00:04.000 --> 00:00:04.010 align:start position:0%
and again
_

00:00:04.010 --> 00:00:06.000 align:start position:0%
and again
and<00:00:04.500><c> again</c>

00:00:06.000 --> 00:00:06.010 align:start position:0%
_
_

00:00:06.010 --> 00:00:08.000 align:start position:0%
_
[Music]
""".replace("_", " ")


def read_cues(text, encoding="utf-8", duration_seconds=100.0):
    cues = normalize_cues(parse_sidecar(text.encode(encoding), Path("a.srt")), duration_seconds)
    return [(cue.start_seconds, cue.end_seconds, cue.text) for cue in cues]


@pytest.mark.parametrize("text", [SRT, VTT], ids=["srt", "vtt"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n", " \n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_saved_forms_give_the_same_cues(text, newline, encoding):
    assert read_cues(text.replace("\n", newline), encoding) == EXPECTED_CUES


def test_rolling_captions_give_each_spoken_line_once():
    expected = [(0.16, 2, "first whisk it"), (2.01, 4, "and again"), (4.01, 6, "and again")]
    assert read_cues(ROLLING_VTT) == expected
    assert read_cues(ROLLING_VTT.partition("\n00:00:02.010 -->")[0]) == expected[:1]


def test_repeated_dialogue_is_kept():
    text = "".join(f"{i}\n00:00:0{i},000 --> 00:00:0{i + 1},000\nPush!\n\n" for i in range(3))
    assert read_cues(text) == [(0, 1, "Push!"), (1, 2, "Push!"), (2, 3, "Push!")]


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        (SRT.replace("♪", ""), "cp1252", "not UTF-8"),
        (SRT.replace("00:00:03,000", "00:00:O3,000"), "utf-8", "line 7 of a.srt"),
        (SRT.replace("03,000 -->", "03,000 ->"), "utf-8", "line 7 of a.srt"),
        (SRT.replace("00:00:03,000", "00:00:09,000"), "utf-8", "line 7 .* ends before"),
        ("<html>Too Many Requests</html>", "utf-8", "not a SubRip or WebVTT"),
    ],
)
def test_malformed_file_error_names_the_cause(text, encoding, message):
    with pytest.raises(VideoError, match=message):
        read_cues(text, encoding)


def test_oversized_file_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(sidecars, "MAX_SIDECAR_BYTES", 10)
    (path := tmp_path / "a.srt").write_text(SRT)
    with pytest.raises(VideoError, match="exceeds"):
        Sidecar(path, None).read_bytes()


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 29), st.integers(0, 29), st.text("ab <>[]\n&;"))))
def test_cues_are_sorted_single_lines_within_the_video(blocks):
    text = "".join(f"0:{start} --> 0:{start + length}\n{t}\n\n" for start, length, t in blocks)
    cues = read_cues(text, duration_seconds=20.0)
    assert [cue[0] for cue in cues] == sorted(cue[0] for cue in cues)
    assert all(0 <= start < end <= 20 and t and t == " ".join(t.split()) for start, end, t in cues)


@pytest.mark.parametrize(
    ("names", "language", "expected"),
    [
        ("a.en.vtt a.SRT", None, "a.SRT"),
        ("a.de.vtt a.en-US.vtt", None, "a.en-US.vtt"),
        ("a.en.vtt a.de-orig.vtt", None, "a.de-orig.vtt"),
        ("a.srt a.en.vtt a.zh-Hans.vtt", "zh", "a.zh-Hans.vtt"),
        ("a.eng.sdh.srt", None, "a.eng.sdh.srt"),
        ("a.en.vtt", "de", None),
        ("a.chapters.vtt a.en.forced.srt ab.srt", None, None),
        ("a.old.mp4 a.old.srt a.old.en.srt", None, None),
    ],
)
def test_sidecar_selection(tmp_path, names, language, expected):
    for name in ["a.mp4", *names.split()]:
        (tmp_path / name).touch()
    feature_set = FeatureSet("transcript", "video", 1, {"subtitles": True, "language": language})
    sidecar = find_sidecar(tmp_path / "a.mp4", feature_set)
    assert (sidecar and sidecar.path.name) == expected


def test_chapters_are_not_a_sidecar(tmp_path):
    (tmp_path / "a.vtt").write_text(f"{sidecars.CHAPTERS_HEADER}\n\n00:00.000 --> 00:01.000\nMix")
    (tmp_path / "a.en.vtt").write_text(VTT)
    feature_set = FeatureSet("transcript", "video", settings={"subtitles": True})
    assert find_sidecar(tmp_path / "a.mp4", feature_set).path.name == "a.en.vtt"


def test_cached_listing_is_invalidated_by_a_new_file(tmp_path):
    feature_set = FeatureSet("transcript", "video", settings={"subtitles": True})
    os.utime(tmp_path, (1, 1))
    assert find_sidecar(tmp_path / "a.mp4", feature_set) is None
    (tmp_path / "a.srt").touch()
    os.utime(tmp_path, (2, 2))
    assert find_sidecar(tmp_path / "a.mp4", feature_set).path.name == "a.srt"
