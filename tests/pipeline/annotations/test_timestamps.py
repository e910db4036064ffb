import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vidground.pipeline.annotations import parse_time
from vidground.pipeline.errors import InputError


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.integers(0, 10 * 3600), st.integers(0, 99))
def test_equivalent_notations_parse_to_equal_floats(whole_seconds, hundredths):
    minutes, seconds = divmod(whole_seconds, 60)
    stems = [
        whole_seconds,
        f"{minutes}:{seconds:02}",
        f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}",
    ]
    times = {parse_time(f"{stem}{mark}{hundredths:02}") for stem in stems for mark in ".,"}
    assert times == {float(f"{whole_seconds}.{hundredths:02}")}


@pytest.mark.parametrize("value", ["1:60", "1:61:00", "1:2:3:4", "", "inf", "1e999", "9ms", True])
def test_invalid_times_are_rejected(value):
    with pytest.raises(InputError, match="not a time"):
        parse_time(value)
