import json

import pytest

import vidground
from tests.support.edge_case_videos import VideoGenerator
from tests.support.fake_encoders import write_video


def write_annotations(path, seconds_by_id):
    query = {"timestamps": [[0, 1]], "sentences": ["x"]}
    path.write_text(json.dumps({k: query | {"duration": v} for k, v in seconds_by_id.items()}))
    return path


@pytest.mark.parametrize(
    ("audio_name", "is_annotated"),
    [
        ("One [AAAAAAAAAA1].f251.webm", True),
        ("One [AAAAAAAAAA1].f251.webm", False),
        ("Audio [AAAAAAAAAA1].webm", True),
    ],
)
def test_audio_file_is_not_a_candidate(run_extraction, tmp_path, audio_name, is_annotated):
    path = write_video(tmp_path / "v" / "One [AAAAAAAAAA1].f137.mp4", 1)
    VideoGenerator(tmp_path).run_ffmpeg("-f", "lavfi", "-i", "sine=d=1", path.with_name(audio_name))
    annotations = write_annotations(tmp_path / "a.json", {"AAAAAAAAAA1": 1})
    report = run_extraction(
        path.parent, tmp_path / "store", annotations=annotations if is_annotated else None
    )
    assert (report.extracted, report.ok) == ([path.stem], True)


def test_relative_path_ids_separate_equal_names(run_extraction, tmp_path):
    paths = [write_video(tmp_path / "v" / name, 1) for name in ("2023/L 1.mp4", "2024/L 1.mkv")]
    location, expected_ids = tmp_path / "store", ["2023/L 1", "2024/L 1"]
    with pytest.raises(vidground.InputError, match="--ids relative-path"):
        run_extraction(tmp_path / "v", location)
    assert sorted(run_extraction(tmp_path / "v", location, ids="relative-path").extracted) == (
        expected_ids
    )
    for inputs in (paths, [path.parent for path in paths], [tmp_path / "v", *paths]):
        assert run_extraction(inputs, location, ids="relative-path").skipped == expected_ids


def test_duration_that_contradicts_the_annotations_is_reported(run_extraction, tmp_path):
    for name in ("cut.ts", "edit.mp4", "longer.mp4", "rounded.mp4"):
        write_video(tmp_path / "v" / name, 4)
    seconds_by_id = {"cut": 12, "edit": 12, "longer": 1, "rounded": 5}
    annotations = write_annotations(tmp_path / "a.json", seconds_by_id)
    for _ in range(2):
        report = run_extraction(tmp_path / "v", tmp_path / "store", annotations=annotations)
        assert (sorted(report.failed), list(report.duration_mismatches)) == (
            ["cut", "edit"],
            ["longer"],
        )
        assert "it lasts 4.0 s, but is annotated as 12.0 s" in report.failed["cut"]
    assert vidground.open_store(tmp_path / "store").video_ids("toy") == ["longer", "rounded"]
