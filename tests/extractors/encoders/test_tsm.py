import pytest

from vidground.extractors.errors import WeightsError
from vidground.extractors.registry import create_encoder

PUBLISHED_NAME = "TSM_kinetics_RGB_resnet50_shift8_blockres_avg_segment{}_e50"


@pytest.mark.parametrize("frames", [8, 16])
@pytest.mark.parametrize("suffix", [".pth", "/ckpt.best.pth.tar"])
@pytest.mark.parametrize("is_symlink", [False, True])
def test_frames_follow_checkpoint_name(tmp_path, frames, suffix, is_symlink):
    path = tmp_path / (PUBLISHED_NAME.format(frames) + suffix)
    path.parent.mkdir(exist_ok=True)
    path.touch()
    if is_symlink:
        (tmp_path / "tsm.pth").symlink_to(path)
        path = tmp_path / "tsm.pth"
    encoder = create_encoder("tsm", {"weights": str(path)})
    assert encoder == create_encoder("tsm", {"weights": str(path), "frames": frames})
    assert (encoder.fetch_weight_files(), encoder.list_warnings()) == ([path], [])
    with pytest.raises(WeightsError, match=f"on {frames} frames, but frames={24 - frames}"):
        create_encoder("tsm", {"weights": str(path), "frames": 24 - frames}).get_weights_digest()


def test_unsupported_frame_count_is_rejected(tmp_path):
    (path := tmp_path / f"{PUBLISHED_NAME.format(32)}.pth").touch()
    with pytest.raises(WeightsError, match="trained on 32 frames"):
        create_encoder("tsm", {"weights": str(path)}).get_weights_digest()


def test_assumed_frame_count_is_reported():
    weights = {"weights": "/data/my_segment8/models/tsm.pth"}
    (warning,) = create_encoder("tsm", weights).list_warnings()
    assert "assumed to be trained on 16 frames" in warning
    for settings in ({}, {"weights": "random"}, weights | {"frames": 16}):
        assert not create_encoder("tsm", settings).list_warnings()
