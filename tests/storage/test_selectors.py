import pytest

from vidground.storage.errors import StoreError
from vidground.storage.records import FeatureSet
from vidground.storage.selectors import select_feature_set

I3D = FeatureSet("i3d", "video", settings={"fps": 16.0})
IMPORTED = FeatureSet("I3D", "video")
TEXT = FeatureSet("siglip-text", "text")


@pytest.mark.parametrize("selector", ["I3D", " I3d : fps=16", I3D.id.upper()])
def test_names_and_ids_are_case_insensitive(selector):
    assert select_feature_set([I3D, TEXT], selector, None) == I3D


def test_text_tower_name_is_case_insensitive():
    assert select_feature_set([I3D, TEXT], "SigLIP", "text") == TEXT


def test_equal_case_takes_precedence():
    assert select_feature_set([I3D, IMPORTED], "i3d", "video") == I3D
    assert select_feature_set([I3D, IMPORTED], "I3D", "video") == IMPORTED
    with pytest.raises(StoreError, match="matches 2 feature sets"):
        select_feature_set([I3D, IMPORTED], "I3d", "video")
