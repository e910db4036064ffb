import hashlib
import json

from tests.extractors.conftest import mirror  # noqa: F401
from vidground.extractors.classifiers import LABELS_BY_ENCODER
from vidground.extractors.weights.sources import Download


def test_labels_are_downloaded_and_digests_shown(run_cli, mirror, monkeypatch, tmp_path):  # noqa: F811
    labels = Download("https://publisher.invalid/labels.txt")
    monkeypatch.setitem(LABELS_BY_ENCODER, "c3d", labels)
    paths = [tmp_path / "a.pickle", tmp_path / "b.pickle"]
    for path in paths:
        path.write_text(path.name)
    command = ["weights", "download", *(f"c3d:weights={path}" for path in paths)]
    (mirror / labels.filename).write_text("<html>Sign in</html>")
    exit_code, stdout, stderr = run_cli(*command)
    assert exit_code == 1 and "has no class labels" in stderr
    assert hashlib.sha256(b"a.pickle").hexdigest() in stdout
    (mirror / labels.filename).write_text("tennis")
    exit_code, stdout, _ = run_cli(*command, "--json")
    assert (exit_code, json.loads(stdout)) == (0, {"c3d": list(map(str, [*paths, labels.path]))})
