import re

import pytest
import torch

import vidground
from vidground.extractors.runtime.runner import Runner


class Constant(torch.nn.Module):
    def __init__(self, output):
        super().__init__()
        self.output = output

    def forward(self, inputs):
        return self.output


def create_runner(base, output, row_count=1):
    class ConstantEncoder(base):
        name = "constant"
        width = 4

        def get_window(self):
            return vidground.Window(2, 2, 1, row_count)

        def get_resize(self):
            return vidground.Resize()

        def build_network(self, files):
            return Constant(output)

    return Runner(ConstantEncoder(), torch.device("cpu"), "float32", batch_size=3)


@pytest.mark.parametrize(
    ("shape", "row_count", "is_valid"),
    [
        ((3, 4), 1, True),
        ((3, 1, 4), 1, True),
        ((3, 2, 4), 2, True),
        ((3, 2, 4), 1, False),
        ((3, 4), 2, False),
        ((6, 4), 1, False),
        ((4, 3), 1, False),
        ((3,), 1, False),
    ],
)
def test_a_window_gives_exactly_its_row_count(shape, row_count, is_valid):
    runner = create_runner(vidground.VideoEncoder, torch.ones(shape), row_count)
    windows = list(torch.zeros(3, 2, 8, 8, 3, dtype=torch.uint8))
    if is_valid:
        assert [rows.shape for rows in runner.encode_windows(windows)] == [(row_count, 4)] * 3
    else:
        with pytest.raises(vidground.EncoderError, match=re.escape(f"not {shape}")):
            runner.encode_windows(windows)


@pytest.mark.parametrize(
    "output",
    [
        torch.ones(2, 4),
        [(torch.ones(5, 4), torch.ones(4))],
        [(torch.ones(4), torch.ones(5, 4))] * 2,
    ],
)
def test_each_sentence_needs_tokens_and_a_pooled_vector(output):
    with pytest.raises(vidground.EncoderError, match="must return a list of 2 pairs"):
        create_runner(vidground.TextEncoder, output).encode_sentences(["a", "b"])
