"""DiDeMo's scores over several annotators, and the Ego4D and TVR submission formats."""

import pytest

from vidground.grounding.evaluation.evaluator import evaluate
from vidground.grounding.evaluation.prediction_files import Prediction, load_predictions
from vidground.pipeline.annotations import Annotations, Query
from vidground.pipeline.errors import InputError

FIRST, SECOND, BOTH, LAST = (0, 5), (5, 10), (0, 10), (20, 25)
DISTRACTORS = [(10, 15), (15, 20), (10, 20)]


@pytest.mark.parametrize(
    ("annotator_spans", "spans", "expected"),
    [
        ([FIRST, FIRST, FIRST, LAST], [FIRST], [100, 100, 100, 100]),
        ([FIRST, FIRST, BOTH, LAST], [FIRST, BOTH], [100, 250 / 3, 0, 100]),
        ([FIRST, SECOND, SECOND, SECOND], [FIRST], [0, 100 / 3, 0, 0]),  # one annotator is no hit
        ([FIRST] * 4, [(1, 2)], [0, 20, 100, 100]),  # ranks round to segments
        ([LAST] * 4, [(20, 30)], [0, 50, 0, 0]),  # not clipped to 25 s
        ([FIRST] * 4, [*DISTRACTORS, (11, 16), LAST, FIRST], [0, 0, 0, 100]),  # a repeat
        ([FIRST] * 4, [*DISTRACTORS, SECOND, LAST, FIRST], [0, 0, 0, 0]),
        ([FIRST], [FIRST], [100, 100, 100, 100]),
    ],
)
def test_didemo_scores_use_every_annotator(annotator_spans, spans, expected):
    query = Query("1", "a", "x", (annotator_spans[0],), 25, {}, tuple(annotator_spans))
    result = evaluate([Prediction("1", tuple(spans))], Annotations((query,)))
    assert [result[key] for key in ("R1@0.7", "mIoU", "Rank@1", "Rank@5")] == pytest.approx(
        expected
    )


def test_ego4d_and_tvr_submissions_are_read():
    result = {"clip_uid": "a", "annotation_uid": "u", "query_idx": 0, "predicted_times": [[1, 2]]}
    [ego4d] = load_predictions({"version": "1.0", "results": [result]})
    assert (ego4d.query_id, ego4d.video_id, ego4d.spans_seconds) == ("u_0", "a", ((1, 2),))

    rows = [[4, 1, 2, 0.5]]
    submission = {"video2idx": {"a": 4}, "SVMR": [{"desc_id": 9, "predictions": rows}]}
    assert load_predictions(submission) == [Prediction("9", ((1, 2),), (0.5,), "a")]
    rows.append([5, 1, 2, 0.4])
    with pytest.raises(InputError, match="predictions in one video"):
        load_predictions(submission)
