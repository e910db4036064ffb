import torch
from torchvision.models import optical_flow

from tests.conformance import ConformanceVectors
from tests.support.tiny_models import load_photo_window
from vidground.extractors.encoders.i3d_flow import Flow
from vidground.extractors.registry import create_encoder, parse_encoder


def test_flow_matches_torchvision():
    encoder = parse_encoder("i3d-flow:weights=random,updates=2")
    assert encoder.default_weights.files[1].url == optical_flow.Raft_Large_Weights.DEFAULT.url
    network = encoder.load_network()
    frames = load_photo_window(4, 128)[0].permute(0, 3, 1, 2).contiguous() / 127.5 - 1
    expected = network.flow.raft(frames[:-1], frames[1:], num_flow_updates=2)[-1]
    optimized = encoder.optimize_network(network, torch.device("cpu"), torch.float32)
    torch.testing.assert_close(optimized.flow(frames), expected, atol=5e-3, rtol=1e-3)


def test_flow_is_cropped_clipped_and_scaled(monkeypatch):
    flow = torch.full((9, 2, 256, 256), torch.nan)
    flow[:, 0, 16:240, 16:240], flow[:, 1, 16:240, 16:240] = 5, -70
    monkeypatch.setattr(Flow, "forward", lambda self, frames: flow)
    network = parse_encoder("i3d-flow:weights=random").load_network()
    monkeypatch.setattr(network.i3d, "compute_features", lambda clips: clips)
    expected = torch.tensor([0.25, -1]).view(1, 2, 1, 1, 1).expand(1, 2, 9, 224, 224)
    torch.testing.assert_close(network(load_photo_window(10, 256)), expected)


def test_flow_stream_matches_conformance_vectors(tmp_path):
    vectors, raft = ConformanceVectors("i3d_flow"), optical_flow.raft_large()
    encoder = create_encoder("i3d-flow", {"weights": str(tmp_path)})
    vectors.save_checkpoints(tmp_path)
    torch.save(raft.state_dict(), tmp_path / encoder.default_weights.files[1].filename)
    network = encoder.load_network()
    torch.testing.assert_close(network.flow.raft.state_dict(), raft.state_dict())
    network = encoder.optimize_network(network, torch.device("cpu"), torch.float32)
    features = network.i3d.compute_features(vectors.generate_input("t16_a"))[0, 0]
    vectors.assert_matches("t16_a", "features", features)
    expected = torch.from_numpy(vectors.expected["t16_a.logits"]).softmax(0)
    torch.testing.assert_close(encoder.load_classifier().compute_probabilities(features), expected)
