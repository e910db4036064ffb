import pytest

from vidground.pipeline.errors import InputError
from vidground.pipeline.recipes import list_built_in_recipes, select_encoders


@pytest.mark.parametrize("recipe", list_built_in_recipes())
def test_random_weights_apply_to_every_video_encoder(recipe):
    encoders = select_encoders([], recipe, random_weights=True)
    assert {(e.kind, e.weights) for e in encoders} == {("video", "random"), ("text", None)}


def test_specs_select_from_a_recipe_and_override_its_settings(tmp_path):
    recipe = tmp_path / "mine.toml"
    text = '[[encoder]]\nname = "i3d"\nfps = 8\nweights = "my.pt"\n[[encoder]]\nname = "bert"\n'
    recipe.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert [encoder.name for encoder in select_encoders([], str(recipe))] == ["i3d", "bert"]
    (i3d,) = select_encoders(["i3d:stride=2"], str(recipe))
    assert (i3d.fps, i3d.stride, i3d.weights) == (8, 2, str(tmp_path / "my.pt"))


@pytest.mark.parametrize(
    ("text", "message"),
    [("name = i3d", "line 1"), ('[encoder]\nname = "i3d"', r"\[\[encoder\]\]"), ("", "encoder")],
)
def test_invalid_recipe_error_gives_the_reason(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        select_encoders([], str(tmp_path / "mine.toml"))


def test_deeply_nested_recipe_is_rejected(tmp_path):
    (tmp_path / "deep.toml").write_text("a=" + "[" * 2000 + "]" * 2000)
    with pytest.raises(InputError, match=r"deep\.toml"):
        select_encoders([], str(tmp_path / "deep.toml"))
