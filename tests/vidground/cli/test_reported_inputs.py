import json

from tests.support.fake_encoders import FakeEncoder, write_video
from tests.support.tiny_models import save_model
from vidground.extractors.sampling import Window


def test_extract_reports_slow_video_assumption_and_truncation(
    run_cli, fake_encoders, monkeypatch, tmp_path
):
    monkeypatch.setattr(FakeEncoder, "requires_distinct_frames", True)
    monkeypatch.setattr(FakeEncoder, "get_window", lambda self: Window(20, 20, 1))
    monkeypatch.setattr(FakeEncoder, "list_warnings", lambda self: ["an assumption"])
    save_model("bert", tmp_path / "bert")
    video, annotations = write_video(tmp_path / "slow.mp4"), tmp_path / "queries.csv"
    long_sentence = " ".join(["door"] * 99)
    annotations.write_text(
        f"video_id,start,end,sentence\nslow,0,1,{long_sentence}\nslow,1,2,door\n"
    )
    command = ["extract", video, "--annotations", annotations, "--workers", 1, "--device", "cpu"]
    command += ["-e", "toy", "-e", f"bert:weights={tmp_path / 'bert'}"]

    exit_code, stdout, _ = run_cli(*command, "--store", tmp_path / "first", "--json")
    report = json.loads(stdout)
    assert (exit_code, list(report["truncated_sentences"].values())) == (0, [[long_sentence]])
    assumption, repeats = report["warnings"]
    assert assumption == "an assumption"
    assert repeats.startswith("slow: 50% of the frames") and repeats.endswith("about 10.")

    _, stdout, _ = run_cli(*command, "--store", tmp_path / "second")
    assert f"Check: {repeats}" in stdout and "truncated 1 sentence, such as 'door" in stdout
