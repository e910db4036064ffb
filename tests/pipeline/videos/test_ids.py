import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vidground.pipeline.annotations import Annotations, Query
from vidground.pipeline.errors import InputError
from vidground.pipeline.videos.ids import match_ids


@pytest.mark.parametrize(
    ("annotation_id", "video_id"),
    [
        ("-2FjMSPITn8", "-2FjMSPITn8"),
        ("-2FjMSPITn8", "Easy_Routine--2FjMSPITn8"),
        ("Wd-dkvEsD5M", "Day-to-night-Wd-dkvEsD5M"),
        ("Wd-dkvEsD5M", "Title [4K] [Wd-dkvEsD5M]"),
        ("Wd-dkvEsD5M", "Title [Wd-dkvEsD5M].f137"),
        ("Wd-dkvEsD5M", "v_Wd-dkvEsD5M"),
        ("v_Wd-dkvEsD5M", "Wd-dkvEsD5M"),
        ("v_Wd-dkvEsD5M", "Title [Wd-dkvEsD5M]"),
        ("v_abcdefghi", "Title-v_abcdefghi"),
        ("s30-d52.avi", "s30-d52"),
        ("s30-d52.avi", "s30-d52-cam-002"),
        ("s30-d52", "s30-d52.avi"),
        ("yacTEParlnQ", "yacTEParlnQ.npy"),
        ("clips\\Take 1.MP4", "Take 1"),
        ("café", unicodedata.normalize("NFD", "café")),
    ],
)
def test_id_matches_its_file_name(annotation_id, video_id):
    assert match_ids([annotation_id], ["other", video_id]) == {annotation_id: video_id}


@pytest.mark.parametrize(
    ("annotation_id", "video_id"),
    [
        ("2FjMSPITn8", "Title--2FjMSPITn8"),
        ("1", "camera-1"),
        ("1", "Lecture [1]"),
        ("intro", "lecture-intro"),
        ("Wd-dkvEsD5M", "wd-dkvesd5m"),
        ("Wd-dkvEsD5M", "TitleWd-dkvEsD5M"),
        ("Wd-dkvEsD5M", "Wd-dkvEsD5M_trimmed"),
        ("NUsG9BgSes0_210.0_360.0", "NUsG9BgSes0"),
        ("take_1.264", "take_1"),
    ],
)
def test_similar_name_does_not_match(annotation_id, video_id):
    assert match_ids([annotation_id], [video_id]) == {}


def test_closest_match_takes_precedence():
    videos = ["Copy-Wd-dkvEsD5M", "v_Wd-dkvEsD5M", "Wd-dkvEsD5M"]
    assert match_ids(["Wd-dkvEsD5M"], videos) == {"Wd-dkvEsD5M": "Wd-dkvEsD5M"}
    assert match_ids(["Wd-dkvEsD5M"], videos[:2]) == {"Wd-dkvEsD5M": "v_Wd-dkvEsD5M"}


@pytest.mark.parametrize("video_id", ["v_lecture-001", "old-lecture-001"])
def test_video_with_its_own_annotation_id_matches_no_other_id(video_id):
    assert match_ids(["lecture-001", video_id], [video_id]) == {video_id: video_id}


def test_ambiguous_id_error_lists_both_videos():
    with pytest.raises(InputError, match=r"'A-Wd-dkvEsD5M', 'B \[Wd-dkvEsD5M\]'"):
        match_ids(["Wd-dkvEsD5M"], ["A-Wd-dkvEsD5M", "B [Wd-dkvEsD5M]"])


@pytest.mark.parametrize("ids", [["day1/a.mp4", "day2/a.mp4"], ["a.mp4", "a.avi"]])
def test_ids_of_different_files_cannot_match_one_video(ids):
    with pytest.raises(InputError, match="all match the video 'a'"):
        match_ids(ids, ["a"])


def test_equivalent_ids_match_the_same_video():
    assert match_ids(["a", "a.mp4"], ["a"]) == {"a": "a", "a.mp4": "a"}


@settings(derandomize=True, max_examples=50, deadline=None)
@given(
    st.dictionaries(
        st.text("aB1_-", min_size=11, max_size=11),
        st.sampled_from(["{}", "v_{}", "A-title-{}", "A title [{}]", None]),
        max_size=8,
    )
)
def test_youtube_ids_match_only_their_own_file(templates):
    files = {
        video_id: template.format(video_id) for video_id, template in templates.items() if template
    }
    assert match_ids(templates, sorted(files.values())) == files


def test_annotations_are_accepted_in_place_of_their_ids():
    annotations = Annotations((Query("1", "v_a", "x", (), None),))
    assert match_ids(annotations, ["a", "b"]) == {"v_a": "a"}


@pytest.mark.parametrize(
    ("annotation_id", "is_match"),
    [
        ("0001.mp4", True),
        ("./0001.mp4", True),
        ("train/0001.mp4", True),
        ("../data/train/0001", True),
        ("C:\\Users\\me\\Train\\0001.mp4", True),
        ("/other/machine/train/0001.mp4", True),
        ("test/0001.mp4", False),
        ("/data/test/0001.mp4", False),
        ("other/train/0001.mp4", False),
        ("test/v_0001", False),
    ],
)
def test_directory_must_agree_with_the_video_path(annotation_id, is_match, caplog):
    matches = match_ids([annotation_id], ["0001"], paths={"0001": "/data/train/0001.mp4"})
    assert matches == ({annotation_id: "0001"} if is_match else {})
    assert ("/data/train/0001.mp4" in caplog.text) != is_match


def test_directory_selects_among_relative_path_ids():
    annotation_ids = ["videos/test/0001.mp4", "train/0001.mp4", "val/0001.mp4"]
    assert match_ids(annotation_ids, ["train/0001", "test/0001"]) == {
        "videos/test/0001.mp4": "test/0001",
        "train/0001.mp4": "train/0001",
    }
