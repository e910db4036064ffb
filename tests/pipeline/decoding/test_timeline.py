import math
from fractions import Fraction
from itertools import accumulate, batched

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from vidground.extractors.sampling import Window
from vidground.pipeline.decoding.timeline import (
    FrameTimes,
    SampleSchedule,
    WindowAssembler,
    assign_samples,
)
from vidground.storage.records import get_row_count, get_row_spans

MILLISECOND = Fraction(1, 1000)


def apply_time_rule(starts, duration, frames, fps, stride, rows):
    """The rule as the documentation states it, in exact arithmetic."""
    count = max(1, math.ceil((duration - MILLISECOND) / stride))
    half = Fraction(1, 2)
    windows = []
    for i in range(math.ceil(count / rows)):
        times = [
            (i + half) * rows * stride + (k + half - half * frames) / fps for k in range(frames)
        ]
        windows.append([max(sum(s <= t + MILLISECOND for s in starts) - 1, 0) for t in times])
    return windows


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    gaps_ms=st.lists(
        st.sampled_from([1, 33, 40, 100, 499, 501, 1000, 7000, 17000]), min_size=1, max_size=20
    ),
    frames=st.sampled_from([1, 2, 5, 16]),
    fps=st.sampled_from(["1", "12.5", "16", "25"]),
    stride=st.sampled_from(["0.1", "0.5", "0.64", "1", "3"]),
    rows=st.sampled_from([1, 4]),
    random=st.randoms(),
)
def test_batches_of_required_frames_follow_the_rule_in_any_order(
    gaps_ms, frames, fps, stride, rows, random
):
    edges = [0, *accumulate(gap * MILLISECOND for gap in gaps_ms)]
    window = Window(frames, float(fps), float(stride), rows)
    starts, ends = np.array([-math.inf, *edges[1:-1]], float), np.array(edges[1:], float)
    schedule, last_index = SampleSchedule([window]), len(ends) - 1
    required = [
        i for i in range(len(ends)) if schedule.is_required(starts[i], ends[i], i == last_index)
    ]
    batches = list(batched(required, random.randint(1, 5)))
    random.shuffle(batches)
    assembler, frames_by_window = WindowAssembler(window), {}
    for batch in map(list, batches):
        times = FrameTimes(starts[batch], ends[batch], last_index in batch)
        frames_by_window.update(assembler.add_samples(assign_samples(window, times), batch))
    windows = [frames_by_window[index] for index in range(len(frames_by_window))]
    assert windows == apply_time_rule(
        edges[:-1], edges[-1], frames, Fraction(fps), Fraction(stride), rows
    )


def test_rows_and_spans():
    assert [get_row_count(seconds, 1) for seconds in (0.0005, 1, 1.001, 1.002, 4)] == [
        1,
        1,
        1,
        2,
        4,
    ]
    assert get_row_spans(3, 1.0, 2.5).tolist() == [[0, 1], [1, 2], [2, 2.5]]
    assert get_row_spans(2, 1.0, 2.0005).tolist() == [[0, 1], [1, 2]]
