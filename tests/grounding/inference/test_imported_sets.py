import numpy as np

import vidground
from tests.support.synthetic_dataset import SENTENCES


def test_run_is_served_by_its_exported_and_imported_sets(dataset, tmp_path, no_plots, caplog):
    dataset.train("pyramid", tmp_path / "run")
    output_directory, store = tmp_path / "out", tmp_path / "store"
    options = {"format": "lighthouse", "features": "i3d", "text_features": "distilbert"}
    vidground.export_features(
        dataset.store, out=output_directory, annotations=dataset.val_file, **options
    )
    vidground.import_features(output_directory, store=store, name="renamed")
    vidground.import_features(
        output_directory, store=store, kind="text", annotations=output_directory / "queries.jsonl"
    )
    caplog.clear()
    run = vidground.load_run(tmp_path / "run")
    expected, actual = (run.open(s).rank("val0", SENTENCES[:1])[0] for s in (dataset.store, store))
    np.testing.assert_array_equal(actual.spans_seconds, expected.spans_seconds)
    np.testing.assert_array_equal(actual.scores, expected.scores)
    assert caplog.messages == []
