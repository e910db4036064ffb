"""The pytorchvideo encoders, against that library as the reference."""

import json

import pytest
import torch

from tests.support.tiny_models import build_zoo_model, initialize_nonzero_weights, load_photo_window
from vidground.extractors.encoders.pytorchvideo import X3D, import_model_hub
from vidground.extractors.errors import WeightsError
from vidground.extractors.registry import create_encoder, parse_encoder


@pytest.mark.parametrize(
    ("spec", "hub_name", "side"),
    [
        ("i3d-r50", "i3d_r50", 200),
        ("slowfast", "slowfast_r50", 200),
        ("x3d:size=xs", "x3d_xs", 160),
    ],
)
def test_downloaded_checkpoint_matches_pytorchvideo_logits(mirror, spec, hub_name, side):
    """`side` is the minimum frame size for the head's pooling kernel."""
    encoder, model = parse_encoder(spec), initialize_nonzero_weights(build_zoo_model(hub_name))
    checkpoint = {"epoch": 195, "model_state": model.state_dict(), "cfg": "DATA: {}"}
    torch.save(
        checkpoint, mirror / encoder.model_spec.filename, _use_new_zipfile_serialization=False
    )
    window = load_photo_window(encoder.get_window().frame_count, side)
    clips = (window.permute(0, 4, 1, 2, 3) / 255 - 0.45) / 0.225
    logits = []
    model.blocks[-1].proj.register_forward_hook(lambda _, inputs, output: logits.append(output))
    slow_frame_indices = torch.linspace(0, 31, 8).long()
    model([clips[:, :, slow_frame_indices], clips] if spec == "slowfast" else clips)

    network = encoder.load_network()
    head = network.classifier
    rows = encoder.optimize_network(network, torch.device("cpu"), torch.float32)(window)
    torch.testing.assert_close(head(rows), logits[0].mean((1, 2, 3)), atol=1e-3, rtol=1e-3)


def test_checkpoint_urls_match_pytorchvideo():
    build_zoo_model("x3d_xs")
    hub = import_model_hub()
    resnet, slowfast, x3d = hub.resnet, hub.slowfast, hub.x3d

    urls = resnet.checkpoint_paths | slowfast.checkpoint_paths | x3d.checkpoint_paths
    for spec in ["i3d-r50", "slowfast", *(f"x3d:size={size}" for size in X3D)]:
        encoder = parse_encoder(spec)
        assert encoder.get_weight_source().origin == urls[encoder.model_spec.hub_name]


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("i3d-r50", "i3d_r50"),
        ("slowfast", "slowfast_r50"),
        ("x3d", "x3d_m"),
        ("i3d-flow", "raft_large"),
    ],
)
def test_published_keys_load_and_missing_key_is_rejected(shared_data, tmp_path, name, keys):
    lines = (shared_data / "keys" / f"{keys}.tsv").read_text().splitlines()[1:]
    shapes = {key: json.loads(shape) for key, shape in (line.split("\t") for line in lines)}
    state = {key: torch.ones(()).expand(shape) for key, shape in shapes.items()}
    encoder, path = create_encoder(name, {}), tmp_path / "weights.pth"
    files = [None, path] if name == "i3d-flow" else [path]
    for is_complete in (True, False):
        torch.save(state if name == "i3d-flow" else {"model_state": state}, path)
        if is_complete:
            assert (next(encoder.build_network(files).parameters()) == 1).all()
            del state[next(iter(state))]
        else:
            with pytest.raises(WeightsError, match="1 missing"):
                encoder.build_network(files)
