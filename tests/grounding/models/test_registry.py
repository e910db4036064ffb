"""Presets and the parsing of settings."""

from vidground.grounding.models.presets import MODELS
from vidground.grounding.models.registry import resolve_settings


def test_presets_are_valid_and_string_overrides_are_parsed():
    for model, spec in MODELS.items():
        for preset, overrides in spec.presets.items():
            assert (resolve_settings(model, preset) != resolve_settings(model)) == bool(overrides)
    assert resolve_settings("mmn", "tacos", {"milestones": "none"}).milestones == ()
    string_overrides = {"milestones": "[8, 13]", "finetune_from_epoch": "none", "dual_path": "true"}
    settings = resolve_settings("mmn", "tacos", string_overrides)
    assert (settings.milestones, settings.finetune_from_epoch, settings.dual_path) == (
        (8, 13),
        None,
        True,
    )
