"""Encoders for any supported Hugging Face model id, preprocessed as by the model's processor."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vidground.extractors.base import RANDOM_WEIGHTS, Encoder, Fps, Frames
from vidground.extractors.classifiers import Classifier
from vidground.extractors.encoders.ade20k import compute_class_shares
from vidground.extractors.encoders.bert import TransformerText
from vidground.extractors.huggingface import architectures
from vidground.extractors.huggingface.base import HubEncoder, HubVideoEncoder
from vidground.extractors.huggingface.towers import PixelNetwork, TextTower, Tower
from vidground.extractors.sampling import Window
from vidground.extractors.weights.hub import HubModel

IMAGENET_NORMALIZATION = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
CLIP = HubModel("openai/clip-vit-base-patch32", "MIT")


def _get_labels(config: Any) -> list[str]:
    return [config.id2label[index] for index in range(config.num_labels)]


def _has_head(config: Any, task: str) -> bool:
    has_timm_head = config.model_type == "timm_wrapper" and config.num_labels > 0
    return has_timm_head or architectures.has_task_head(config, task)


def _pop_head(model: Any) -> nn.Module | None:
    """Replace the model's only linear head with Identity and return it. None if not unique."""
    timm_head = model.timm_model.get_classifier() if hasattr(model, "timm_model") else None
    heads = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear)
        and module.out_features == model.config.num_labels
        and (module is timm_head or "classifier" in name)
    }
    if len(heads) != 1:
        return None
    name, head = heads.popitem()
    model.set_submodule(name, nn.Identity())
    return head


def _compute_pooled_features(model: Any, pixels: Tensor) -> Tensor:
    output = model(pixels)
    if (logits := output.get("logits")) is not None:
        return logits.flatten(1)
    tokens: Tensor = output.last_hidden_state
    if hasattr(getattr(model, "pooler", None), "dense"):  # ViT's, which is seldom trained
        return tokens[:, 0]
    if (pooled := output.get("pooler_output")) is not None:
        return pooled.flatten(1)
    return tokens.mean(1) if tokens.ndim == 3 else tokens.mean((2, 3))


class Backbone(HubVideoEncoder):
    """A classifier's features are its last layer's input. Other models' are their pooled output."""

    @property
    def _task(self) -> str:
        is_video = self.family is architectures.VIDEO
        return "VideoClassification" if is_video else "ImageClassification"

    def build_from_config(self, config: Any, files: list[Path]) -> nn.Module:
        import transformers

        def compute_features(model: Any, clips: Tensor) -> Tensor:
            pixels = clips if self.family is architectures.VIDEO else clips[:, 0]
            return _compute_pooled_features(model, pixels)

        if _has_head(config, self._task):
            loader = getattr(transformers, f"AutoModelFor{self._task}")
            model = self.create_model(loader, config, files)
            if head := _pop_head(model):
                return PixelNetwork(model, self.preprocessing, compute_features, head)
        if hasattr(config, "mask_ratio"):
            config.mask_ratio = 0.0  # a masked autoencoder would drop patches at random
        model = self.create_model(transformers.AutoModel, config, files)
        return PixelNetwork(model, self.preprocessing, compute_features)

    def may_have_classifier(self) -> bool:
        return _has_head(self.load_validated_config(), self._task)

    def load_classifier(self) -> Classifier | None:
        network: Any = self.load_network() if self.may_have_classifier() else None
        if network is None or network.head is None:
            return None
        config = network.model.config
        if config.problem_type == "multi_label_classification":
            return Classifier(_get_labels(config), nn.Sequential(network.head, nn.Sigmoid()))
        return Classifier.from_logits(_get_labels(config), network.head)


class HubImage(Backbone):
    name = "hf-image"
    summary = "A Hugging Face or timm image model, by id, on each row's middle frame"
    family = architectures.IMAGE
    default_weights = HubModel("facebook/dinov2-small", "Apache-2.0")

    def build_default_config(self) -> tuple[Any, Any]:
        from transformers import BitImageProcessor, Dinov2Config

        config = Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)
        return config, BitImageProcessor(size={"shortest_edge": 256}, **IMAGENET_NORMALIZATION)


class HubVideo(Backbone):
    name = "hf-video"
    summary = "A Hugging Face video model, by id, on as many frames as it was trained with"
    family = architectures.VIDEO
    default_weights = HubModel(
        "MCG-NJU/videomae-base-finetuned-kinetics", "CC BY-NC 4.0 (non-commercial)"
    )
    cpu_batch_size = 1
    gpu_batch_size = 16

    fps: Fps = 7.5

    def build_default_config(self) -> tuple[Any, Any]:
        from transformers import VideoMAEConfig, VideoMAEImageProcessor

        config = VideoMAEConfig(num_labels=400, architectures=["VideoMAEForVideoClassification"])
        return config, VideoMAEImageProcessor(**IMAGENET_NORMALIZATION)

    @cached_property
    def _frame_count(self) -> int:
        config = self.load_validated_config()
        return int(getattr(config, "num_frames", None) or config.frames_per_clip)

    def get_window(self) -> Window:
        return Window(self._frame_count, self.fps, self.stride)


class HubClip(Tower, HubVideoEncoder):
    name = "hf-clip"
    summary = "The image tower of a Hugging Face image-text model, by id"
    family = architectures.IMAGE_TEXT
    default_weights = CLIP

    def build_default_config(self) -> tuple[Any, Any]:
        from transformers import CLIPConfig, CLIPImageProcessor

        return CLIPConfig(), CLIPImageProcessor()

    def get_paired_encoders(self) -> list[Encoder]:
        if self.weights == RANDOM_WEIGHTS:
            return []
        return [HubClipText(model=self.model, weights=self.weights, dtype=self.dtype)]

    def build_from_config(self, config: Any, files: list[Path]) -> nn.Module:
        from transformers import AutoModel

        model = self.create_model(AutoModel, config, files)
        model.text_model = None
        return PixelNetwork(model, self.preprocessing, _compute_image_features)


def _compute_image_features(model: Any, clips: Tensor) -> Tensor:
    features: Tensor = model.get_image_features(pixel_values=clips[:, 0]).pooler_output
    return features


class HubClipText(HubEncoder, TextTower):
    name = "hf-clip-text"
    summary = "The text tower of the same model, which joins every run of hf-clip"
    family = architectures.IMAGE_TEXT
    default_weights = CLIP


class HubSegmenter(HubVideoEncoder):
    name = "hf-ade20k"
    summary = "As ade20k, from a Hugging Face segmenter, by id; 150-d"
    family = architectures.SEGMENTER
    default_weights = HubModel(
        "nvidia/segformer-b0-finetuned-ade-512-512", "NVIDIA Source Code License (non-commercial)"
    )
    cpu_batch_size = 1
    gpu_batch_size = 16

    fps: Fps = 2
    frames: Frames = 2

    def build_default_config(self) -> tuple[Any, Any]:
        from transformers import SegformerConfig, SegformerImageProcessor

        return SegformerConfig(num_labels=architectures.ADE20K_CLASSES), SegformerImageProcessor()

    def get_feature_width(self) -> int:
        return architectures.ADE20K_CLASSES

    def get_window(self) -> Window:
        return Window(self.frames, self.fps, self.stride)

    def build_from_config(self, config: Any, files: list[Path]) -> nn.Module:
        from transformers import AutoModelForSemanticSegmentation

        model = self.create_model(AutoModelForSemanticSegmentation, config, files)
        return PixelNetwork(model, self.preprocessing, _compute_max_class_shares)

    def load_classifier(self) -> Classifier:
        return Classifier(_get_labels(self.load_validated_config()), nn.Identity())


def _compute_max_class_shares(model: Any, clips: Tensor) -> Tensor:
    size = clips.shape[3], clips.shape[4]
    shares = [compute_class_shares(model(frames).logits, size) for frames in clips.unbind(1)]
    return torch.stack(shares).amax(0)


class HubText(HubEncoder, TransformerText):
    name = "hf-text"
    summary = "A Hugging Face text encoder, by id"
    family = architectures.TEXT
    default_weights = HubModel("sentence-transformers/all-MiniLM-L6-v2", "Apache-2.0")


def create_sentence_encoder(id_or_directory: str) -> HubText:
    """`id_or_directory` is a Hugging Face id, or the absolute path of a model's directory."""
    if Path(id_or_directory).is_absolute():
        return HubText(weights=id_or_directory, dtype="float32")
    return HubText(model=id_or_directory, dtype="float32")
