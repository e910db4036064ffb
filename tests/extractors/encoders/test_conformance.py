"""I3D, C3D, TSM and ADE20K against their publishers' code, from the download to the rows."""

import hashlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from tests.conformance import ConformanceVectors
from vidground.extractors.encoders.ade20k import Ade20k
from vidground.extractors.encoders.c3d import C3d
from vidground.extractors.encoders.i3d import I3d, I3dNetwork
from vidground.extractors.encoders.tsm import Tsm
from vidground.extractors.errors import WeightsError
from vidground.extractors.runtime.allocator import configure_allocator

CPU = torch.device("cpu")


def iter_implementations(encoder, network=None):
    """Yield the eager network, then the optimized one, which modifies it in place."""
    network = network or encoder.load_network()
    yield network
    yield encoder.optimize_network(network, CPU, torch.float32)


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.fixture(scope="module", autouse=True)
def extraction_allocator():
    configure_allocator()


@pytest.fixture(scope="module")
def i3d():
    return ConformanceVectors("i3d_rgb")


@pytest.fixture(scope="class")
def c3d():
    return ConformanceVectors("c3d")


def test_generated_tensors_match_manifest_checksums(i3d):
    (state,), (file,) = i3d.states, i3d.manifest["files"]
    weights = b"".join(state[k].numpy().tobytes() for k in sorted(state) if "batches" not in k)
    assert hashlib.sha256(weights).hexdigest() == file["weights_sha256"]
    clip = i3d.generate_input("t16_b").numpy().tobytes()
    assert hashlib.sha256(clip).hexdigest() == i3d.cases["t16_b"]["input_sha256"]


class TestI3d:
    def test_rgb_stream_matches_reference(self, i3d, mirror, monkeypatch):
        (path,) = i3d.save_checkpoints(mirror)
        with pytest.raises(WeightsError, match="checksum"):
            I3d().load_network()
        blob = hashlib.sha1(b"blob %d\0" % path.stat().st_size + path.read_bytes()).hexdigest()
        files = (replace(I3d.default_weights.files[0], git_blob=blob),)
        monkeypatch.setattr(I3d, "default_weights", replace(I3d.default_weights, files=files))
        cases_by_implementation = [["t16_b", "t17_a"], ["t16_a", "t17_a", "t64_a"]]
        for network, cases in zip(
            iter_implementations(I3d()), cases_by_implementation, strict=True
        ):
            for case in cases:
                features = network.compute_features(i3d.generate_input(case))[0, 0]
                i3d.assert_matches(case, "features", features)
                i3d.assert_matches(case, "logits", network.classifier(features))

    def test_flow_stream_matches_reference(self, tmp_path):
        vectors = ConformanceVectors("i3d_flow")
        eager = (
            I3dNetwork(*vectors.save_checkpoints(tmp_path), channels=2).eval().requires_grad_(False)
        )
        for network, cases in zip(
            iter_implementations(I3d(), eager), [["t16_a"], vectors.cases], strict=True
        ):
            for case in cases:
                vectors.assert_matches(
                    case, "features", network.compute_features(vectors.generate_input(case))[0, 0]
                )

    def test_hassony2_keys_load_the_same_weights(self, i3d, tmp_path):
        assert_same_weights(
            *(
                I3dNetwork(*i3d.save_checkpoints(tmp_path, layout))
                for layout in ("key", "hassony2_key")
            )
        )

    def test_charades_head_uses_sigmoid_and_class_ids(self, i3d, tmp_path):
        state = {k: v[:157] if k.startswith("logits") else v for k, v in i3d.states[0].items()}
        torch.save(state, tmp_path / "rgb_charades.pt")
        classifier = I3d(weights=str(tmp_path / "rgb_charades.pt")).load_classifier()
        logits = torch.from_numpy(i3d.expected["t16_a.logits"][:157])
        actual = classifier.compute_probabilities(torch.from_numpy(i3d.expected["t16_a.features"]))
        torch.testing.assert_close(actual, logits.sigmoid())
        assert classifier.labels[92] == "c092"

    def test_rgb_stream_rejects_flow_weights(self, i3d, tmp_path):
        key = "Conv3d_1a_7x7.conv3d.weight"
        torch.save(i3d.states[0] | {key: i3d.states[0][key][:, :2]}, tmp_path / "flow.pt")
        with pytest.raises(WeightsError, match=f"1 with a different shape, such as {key}"):
            I3d(weights=str(tmp_path / "flow.pt")).load_network()


class TestC3d:
    def test_every_layer_matches_reference(self, c3d, mirror, monkeypatch):
        c3d.save_checkpoints(mirror)
        for network, case in zip(iter_implementations(C3d()), c3d.cases, strict=True):
            c3d.assert_matches(case, "fc6", network.body(c3d.generate_input(case))[0])
        for network in iter_implementations(C3d(layer="fc8", pool5="caffe")):
            c3d.assert_matches(
                "t16_a", "variant.caffe_pool5.logits", network.body(c3d.generate_input("t16_a"))[0]
            )
        monkeypatch.setattr("vidground.extractors.encoders.c3d.load_sports1m_labels", list)
        for layer, stored in [("fc6", "fc6"), ("fc7", "fc7"), ("fc8", "logits")]:
            rows = torch.from_numpy(c3d.expected[f"t16_a.{stored}"])
            c3d.assert_matches(
                "t16_a", "probs", C3d(layer=layer).load_classifier().compute_probabilities(rows)
            )

    def test_mmaction2_keys_load_without_fc8(self, c3d, tmp_path):
        (path,) = c3d.save_checkpoints(tmp_path, "mmaction2_key")
        network = C3d(weights=str(path), layer="fc7").load_network()
        c3d.assert_matches("t16_a", "fc7", network.body(c3d.generate_input("t16_a"))[0])
        with pytest.raises(WeightsError, match="2 missing, such as fc8"):
            C3d(weights=str(path), layer="fc8").load_network()


@pytest.mark.parametrize("frames, cases", [(16, ["t16_a", "t16_b"]), (8, ["t8_a"])])
def test_tsm_matches_reference(mirror, frames, cases):
    vectors = ConformanceVectors("tsm_r50")
    (path,) = vectors.save_checkpoints(mirror)
    path.rename(path.with_name(path.name.replace("segment16", f"segment{frames}")))
    for network in iter_implementations(Tsm(frames=frames)):
        network.normalize = nn.Identity()
        # One batch, as the shift must not cross from a window to the next.
        rows = network(torch.cat([vectors.generate_input(case).transpose(1, 2) for case in cases]))
        for case, features in zip(cases, rows, strict=True):
            vectors.assert_matches(case, "features", features)
            vectors.assert_matches(case, "logits", network.classifier(features))


def test_ade20k_matches_reference(mirror):
    vectors = ConformanceVectors("ade20k_mobilenetv2dilated_c1")
    vectors.save_checkpoints(mirror)
    for network in iter_implementations(Ade20k()):
        for case in vectors.cases:
            frame = vectors.generate_input(case)[:, :, 0]
            (logits,) = network.body(frame)
            vectors.assert_matches(case, "logits", logits)
            (class_mean,) = network.compute_shares(logits[None], frame.shape[2:])
            vectors.assert_matches(case, "class_mean", class_mean)
    assert_same_weights(Ade20k().load_network(), Ade20k(weights=str(mirror)).load_network())


IMAGENET = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])


@pytest.mark.parametrize(
    "encoder_type, settings, expected",
    [
        (I3d, {}, lambda rgb: 2 * rgb / 255 - 1),
        (C3d, {}, lambda rgb: rgb[::-1] - [90.25, 97.66, 101.41]),
        (C3d, {"pixels": "raw"}, lambda rgb: rgb),
        (Tsm, {}, lambda rgb: (rgb / 255 - IMAGENET[0]) / IMAGENET[1]),
        (Ade20k, {}, lambda rgb: (rgb / 255 - IMAGENET[0]) / IMAGENET[1]),
    ],
)
def test_pixel_normalization_matches_reference(encoder_type, settings, expected, monkeypatch):
    """The conformance vectors' inputs are already normalized, so they do not cover this."""

    class InputCaptured(Exception):
        pass

    class CaptureInput(nn.Module):
        def forward(self, x):
            raise InputCaptured(x)

    monkeypatch.setattr("vidground.extractors.encoders.c3d._build_body", lambda *_: nn.Identity())
    network = encoder_type(weights="random", **settings).load_network()
    network.body = CaptureInput()
    rgb = np.array([250, 100, 3])
    with pytest.raises(InputCaptured) as captured:
        network(torch.tensor(rgb, dtype=torch.uint8).repeat(1, 16, 2, 5, 1))
    colors = captured.value.args[0].movedim(1, -1).reshape(-1, 3)
    np.testing.assert_allclose(colors, np.broadcast_to(expected(rgb), colors.shape), atol=1e-4)
