import pytest
import torch
from torch import nn

from vidground.grounding.models.settings import Settings
from vidground.grounding.training.trainer import get_learning_rate_factor
from vidground.grounding.training.weight_average import WeightAverage


def list_factors(**settings):
    settings = Settings(epochs=4, **settings)
    return [get_learning_rate_factor(settings, 1 + step // 2, step + 1, 2) for step in range(8)]


def test_learning_rate_follows_milestones_warmup_and_cosine():
    assert list_factors(milestones=(2,)) == pytest.approx([1] * 4 + [0.1] * 4)
    assert list_factors(warmup_fraction=0.5) == [0.25, 0.5, 0.75, 1, 1, 1, 1, 1]
    assert list_factors(schedule="cosine")[::2] == pytest.approx(
        [1, 0.85355, 0.5, 0.14645], abs=1e-5
    )


@torch.no_grad()
def test_weight_average_is_applied_only_inside_its_context():
    model = nn.Linear(1, 1, bias=False)
    model.weight.fill_(0)
    average = WeightAverage(model, decay=0.5)
    for step_count, value in ((2, 4), (100, 7)):  # decays of 0.25 during the warm-up, then 0.5
        model.weight.fill_(value)
        average.update(step_count)
    with average.apply_to_model():
        assert model.weight.item() == 5
    assert (model.weight.item(), average.state_dict()["weight"].item()) == (7, 5)
