"""The settings of I3D, C3D, TSM and ADE20K, the recipes that use them, and half precision."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from tests.support.tiny_models import compute_min_cosine, load_photo_frames
from vidground.extractors.encoders.ade20k import Ade20k, Ade20kNetwork
from vidground.extractors.encoders.tsm import Tsm
from vidground.extractors.errors import EncoderError, WeightsError
from vidground.extractors.registry import parse_encoder
from vidground.extractors.runtime.precision import select_training_dtype
from vidground.extractors.sampling import Window
from vidground.extractors.weights.hub import HubModel
from vidground.pipeline.decoding.timeline import get_sample_times
from vidground.pipeline.recipes import select_encoders

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    "spec", ["i3d:frames=8", "i3d:rows=4", "i3d:frames=64,rows=4,fps=25", "tsm:frames=12"]
)
def test_invalid_window_settings_are_rejected(spec):
    with pytest.raises(EncoderError, match="frames"):
        parse_encoder(spec)


@pytest.mark.parametrize("recipe, stride", [("youmakeup", 1), ("charades-sta", 0.64)])
def test_recipe_encoders_share_one_stride(recipe, stride):
    video_encoders = [encoder for encoder in select_encoders([], recipe) if encoder.kind == "video"]
    assert [encoder.get_window().stride_seconds for encoder in video_encoders] == [stride] * 4


def test_youmakeup_i3d_keeps_every_second_time_step():
    (encoder,) = select_encoders(["i3d"], "youmakeup", random_weights=True)
    times = get_sample_times(encoder.get_window(), 1)
    np.testing.assert_allclose(times, 4 + (np.arange(64) + 0.5) / 16)
    assert encoder.get_resize().get_scaled_size(720, 1280) == (224, 224)
    network, last_block = encoder.load_network(), torch.rand(2, 1024, 8, 7, 7)
    network.body = nn.Identity()
    expected = last_block[:, :, [0, 2, 4, 6]].mean((3, 4)).transpose(1, 2)
    torch.testing.assert_close(network.compute_features(last_block), expected)


@pytest.mark.parametrize(
    "size, scaled",
    [
        ((720, 1280), (456, 800)),
        ((640, 480), (600, 456)),
        ((400, 1600), (256, 1000)),
        ((2, 8000), (8, 1000)),
    ],
)
def test_ade20k_resize_caps_and_aligns_sides(size, scaled):
    assert Ade20k().get_resize().get_scaled_size(*size) == scaled


@pytest.mark.parametrize(
    "frames, fps, stride, window_frames",
    [(2, 2, 1, 2), (2, 1.5625, 0.64, 9), (5, 2, 1, 19), (3, 2.5, 1, 3), (1, 2, 1, 1)],
)
def test_rows_that_share_frames_keep_their_sample_times(frames, fps, stride, window_frames):
    encoder = Ade20k(frames=frames, fps=fps, stride=stride, weights="random")
    window, network = encoder.get_window(), encoder.load_network()
    assert window.frame_count == window_frames
    per_frame_network = Ade20kNetwork(network.body, frames=1, hop=1)
    pixels = torch.randint(256, (2, window.frame_count, 8, 16, 3), dtype=torch.uint8)
    rows, class_fractions, times = (
        network(pixels),
        per_frame_network(pixels),
        get_sample_times(window, 0),
    )
    assert rows.shape == (2, window.row_count, 150)
    for row in range(window.row_count):
        row_frame_mask = np.isclose(
            times[:, None], get_sample_times(Window(frames, fps, stride), row)
        ).any(1)
        assert row_frame_mask.sum() == frames
        torch.testing.assert_close(rows[:, row], class_fractions[:, row_frame_mask].amax(1))


def load_imagenet_weights(model):
    try:
        files = HubModel(f"timm/{model}", "").fetch_files()
    except WeightsError as error:
        pytest.skip(f"the model is unavailable from the Hugging Face hub: {error}")
    return load_file(next(file for file in files if file.suffix == ".safetensors"))


def build_trained_tsm():
    """With the ResNet-50 that TSM's training started from."""
    encoder = Tsm(weights="random", frames=8)
    network, state = encoder.load_network(), load_imagenet_weights("resnet50.tv_in1k")
    network.body.load_state_dict({k: v for k, v in state.items() if not k.startswith("fc.")})
    return encoder, network


def build_trained_ade20k():
    """With an ImageNet MobileNetV2, whose own head scores 150 of its classes at every position."""
    import timm

    model = timm.create_model("mobilenetv2_100").eval().requires_grad_(False)
    model.load_state_dict(state := load_imagenet_weights("mobilenetv2_100.ra_in1k"))
    encoder = Ade20k(weights="random")
    network = encoder.load_network()
    backbone = network.body[0]
    backbone.load_state_dict(
        dict(zip(backbone.state_dict(), model.state_dict().values(), strict=False))
    )
    scores = nn.Conv2d(1280, 150, 1).requires_grad_(False)
    scores.weight[:, :, 0, 0], scores.bias[:] = (
        state[f"classifier.{name}"][:900:6] for name in ("weight", "bias")
    )
    network.body[1] = nn.Sequential(model.conv_head, model.bn2, scores).eval()
    return encoder, network


@pytest.mark.skipif(select_training_dtype(CPU) != torch.bfloat16, reason="this CPU has no bfloat16")
@pytest.mark.parametrize("build_trained", [build_trained_tsm, build_trained_ade20k])
def test_bfloat16_matches_float32_with_trained_weights(build_trained):
    """Untrained weights hide rounding errors, so they cannot show this."""
    encoder, network = build_trained()
    photo = torch.tensor(np.stack(load_photo_frames(encoder.frames)))[:, 60:284, 120:344]
    windows = torch.stack([photo, photo // 8, photo * 0])
    expected = network(windows)
    with torch.autocast("cpu", torch.bfloat16):
        assert (
            compute_min_cosine(
                encoder.optimize_network(network, CPU, torch.bfloat16)(windows), expected
            )
            > 0.999
        )
