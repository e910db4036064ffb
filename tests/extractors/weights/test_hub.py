"""Which files are fetched from the hub, and when. A mock replaces `snapshot_download`."""

import shutil
from fnmatch import fnmatch

import pytest
import torch

from tests.support.tiny_models import (
    encode_frames,
    load_photo_frames,
    save_model,
)
from vidground.extractors.errors import EncoderError
from vidground.extractors.registry import parse_encoder
from vidground.extractors.weights.hub import HubModel


class TestDownloads:
    @pytest.fixture
    def fetched_files(self, tmp_path, monkeypatch):
        """The file names fetched so far from a mock hub that serves `tmp_path / "repo"`."""
        fetched, snapshot = [], tmp_path / "snapshot"
        snapshot.mkdir()

        def download_snapshot(repo, allow_patterns, ignore_patterns, force_download=False):
            for file in (tmp_path / "repo").iterdir():
                if any(fnmatch(file.name, pattern) for pattern in allow_patterns):
                    fetched.append(file.name)
                    if force_download or not (snapshot / file.name).exists():
                        shutil.copy(file, snapshot)
            return str(snapshot)

        monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
        monkeypatch.setenv("VIDGROUND_CACHE", str(tmp_path / "cache"))
        return fetched

    def test_unsupported_model_is_rejected_before_tensor_download(self, tmp_path, fetched_files):
        save_model("gpt2", tmp_path / "repo")
        with pytest.raises(EncoderError, match=r"some/model \(gpt2\) is not"):
            parse_encoder("hf-image:model=some/model").get_weights_digest()
        assert "config.json" in fetched_files and "model.safetensors" not in fetched_files

    def test_web_page_is_rejected_and_later_replaced(self, tmp_path, fetched_files):
        save_model("vit", tmp_path / "repo")
        path, source = tmp_path / "repo" / "model.safetensors", HubModel("some/model", "MIT")
        content = path.read_bytes()
        path.write_text("<html>Sign in</html>")
        with pytest.raises(EncoderError, match="safetensors is a web page"):
            source.fetch_files()
        path.write_bytes(content)
        source.fetch_files()
        (tmp_path / "snapshot" / path.name).write_text("<html>Sign in</html>")
        assert not source.is_cached()
        assert content in [file.read_bytes() for file in source.fetch_files()]

    def test_random_weights_download_only_config(self, tmp_path, fetched_files):
        save_model("vit", tmp_path / "repo")
        encoder = parse_encoder("hf-image:model=some/model,weights=random")
        assert encode_frames(encoder, load_photo_frames(1)).shape == (32,)
        assert "model.safetensors" not in fetched_files

    @pytest.mark.parametrize("expected_file", ["model.safetensors", "pytorch_model.bin"])
    def test_one_tensor_format_is_downloaded_once(self, tmp_path, fetched_files, expected_file):
        model, _ = save_model("vit", tmp_path / "repo")
        torch.save(model.state_dict(), tmp_path / "repo" / "pytorch_model.bin")
        if expected_file != "model.safetensors":
            (tmp_path / "repo" / "model.safetensors").unlink()
        assert not parse_encoder("hf-image:model=some/model").has_local_weights()
        parse_encoder("hf-image:model=https://huggingface.co/some/model").fetch_weight_files()
        assert [name for name in fetched_files if not name.endswith((".json", ".txt"))] == [
            expected_file
        ]
        fetched_files.clear()
        encoder = parse_encoder("hf-image:model=some/model")
        assert encoder.has_local_weights()
        torch.testing.assert_close(encoder.load_network().model.state_dict(), model.state_dict())
        assert not fetched_files
