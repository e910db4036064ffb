"""Small untrained models, saved in their publishers' file formats."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from vidground.extractors.encoders.pytorchvideo import import_model_hub
from vidground.extractors.errors import WeightsError
from vidground.extractors.layers import initialize_weights
from vidground.extractors.runtime.runner import Runner
from vidground.pipeline.decoding.frames import Geometry
from vidground.pipeline.videos.sample_dataset import PHOTOGRAPH_DIRECTORY

WORDS = ["a", "person", "open", "opens", "the", "door", "and", "eat", "eats", "sandwich", "laugh"]
TRANSFORMER_CONFIG = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
    "initializer_range": 0.1,
}
SQUARE_SIZE = {"height": 32, "width": 32}
CROP_SETTINGS = {"size": {"shortest_edge": 36}, "crop_size": SQUARE_SIZE}
VISION_CONFIG = {**TRANSFORMER_CONFIG, "image_size": 32, "patch_size": 8}
TEXT_CONFIG = {**TRANSFORMER_CONFIG, "vocab_size": 32, "max_position_embeddings": 16}
TEXT_TOWER_CONFIG = {**TEXT_CONFIG, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
T5_CONFIG = {
    "vocab_size": 32,
    "d_model": 32,
    "d_kv": 8,
    "d_ff": 48,
    "num_layers": 1,
    "num_heads": 2,
}
STAGES_CONFIG = {"hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]}
SEGFORMER_CONFIG = {**STAGES_CONFIG, "num_attention_heads": [1] * 4, "decoder_hidden_size": 16}

# The model's class and config, then its image processor's class and settings.
MODELS = {
    "vit": ("ViTModel", VISION_CONFIG, "ViTImageProcessor", {"size": SQUARE_SIZE}),
    "vit-classifier": (
        "ViTForImageClassification",
        VISION_CONFIG,
        "ViTImageProcessor",
        {"size": SQUARE_SIZE},
    ),
    "mae": ("ViTMAEModel", VISION_CONFIG, "ViTImageProcessor", {"size": SQUARE_SIZE}),
    "convnext": (
        "ConvNextModel",
        STAGES_CONFIG,
        "ConvNextImageProcessor",
        {"size": {"shortest_edge": 64}},
    ),
    "bgr": ("ViTModel", VISION_CONFIG, "MobileViTImageProcessor", CROP_SETTINGS),
    "padded": ("ViTModel", VISION_CONFIG, "DetrImageProcessor", {}),
    "wrong-size": ("ViTModel", VISION_CONFIG, "ViTImageProcessor", {}),
    "clip": (
        "CLIPModel",
        {"text_config": TEXT_TOWER_CONFIG, "vision_config": VISION_CONFIG, "projection_dim": 24},
        "CLIPImageProcessor",
        CROP_SETTINGS,
    ),
    "videomae": (
        "VideoMAEForVideoClassification",
        {**VISION_CONFIG, "num_frames": 4, "num_labels": 5},
        "VideoMAEImageProcessor",
        CROP_SETTINGS,
    ),
    "timesformer": (
        "TimesformerForVideoClassification",
        {**VISION_CONFIG, "num_frames": 4},
        "VideoMAEImageProcessor",
        CROP_SETTINGS,
    ),
    "vivit": (
        "VivitModel",
        {**TRANSFORMER_CONFIG, "image_size": 32, "num_frames": 4, "tubelet_size": [2, 8, 8]},
        "VivitImageProcessor",
        CROP_SETTINGS,
    ),
    "vjepa2": (
        "VJEPA2Model",
        {
            **TRANSFORMER_CONFIG,
            "crop_size": 32,
            "patch_size": 8,
            "frames_per_clip": 4,
            "pred_hidden_size": 24,
        }
        | {"pred_num_attention_heads": 2, "pred_num_hidden_layers": 1},
        "VJEPA2VideoProcessor",
        CROP_SETTINGS,
    ),
    "segformer": (
        "SegformerForSemanticSegmentation",
        {**SEGFORMER_CONFIG, "num_labels": 150, "initializer_range": 0.3},
        "SegformerImageProcessor",
        {"size": {"height": 64, "width": 64}},
    ),
    "cityscapes": (
        "SegformerForSemanticSegmentation",
        {**SEGFORMER_CONFIG, "num_labels": 19},
        "SegformerImageProcessor",
        {},
    ),
    "bert": ("BertForMaskedLM", TEXT_CONFIG, None, {}),
    "mpnet": ("MPNetForMaskedLM", TEXT_CONFIG, None, {}),
    "t5": ("T5ForConditionalGeneration", T5_CONFIG, None, {}),
    "t5-encoder": ("T5EncoderModel", T5_CONFIG, None, {}),
    "gpt2": ("GPT2Model", {"vocab_size": 32, "n_embd": 32, "n_layer": 1, "n_head": 2}, None, {}),
}

requires_parser = pytest.mark.skipif(
    not find_spec("en_core_web_sm"), reason="spaCy's en_core_web_sm is not installed"
)


def save_model(name, directory):
    """Return the model and its image processor."""
    import transformers

    model_name, config, processor_name, settings = MODELS[name]
    model_class = getattr(transformers, model_name)
    torch.manual_seed(1)
    model = model_class(model_class.config_class(**config)).eval().requires_grad_(False)
    model.save_pretrained(directory)
    special_tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    vocabulary = {word: index for index, word in enumerate(special_tokens + WORDS)}
    transformers.BertTokenizer(vocabulary).save_pretrained(directory)
    processor = getattr(transformers, processor_name)(**settings) if processor_name else None
    if processor:
        processor.save_pretrained(directory)
    return model, processor


def save_glove(path):
    vectors = np.random.default_rng(0).normal(size=(len(WORDS), 300)).round(4).astype(np.float32)
    lines = [" ".join([word, *map(str, row)]) for word, row in zip(WORDS, vectors, strict=True)]
    path.write_text("\n".join(lines) + "\n")
    return dict(zip(WORDS, vectors, strict=True))


def build_zoo_model(name):
    hub = import_model_hub()

    return getattr(hub, name)().eval().requires_grad_(False)


def fetch_model_directory(encoder):
    try:
        return encoder.fetch_weight_files()[0].parent
    except WeightsError as error:
        pytest.skip(f"the model is unavailable from the Hugging Face hub: {error}")


def load_photo_frames(count):
    """A pan over a photograph, at a shape whose long side scales to a non-integer size."""
    photo = np.array(Image.open(PHOTOGRAPH_DIRECTORY / "coffee.jpg"))
    return [np.ascontiguousarray(photo[20:380, 3 * k : 3 * k + 480]) for k in range(count)]


def create_runner(encoder, precision="float32"):
    return Runner(encoder, torch.device("cpu"), precision)


def encode_frames(encoder, frames, precision="float32"):
    """One window's row, with the same resize as in extraction."""
    window = np.stack(
        [Geometry(*f.shape[:2]).transform_frame(f, encoder.get_resize()) for f in frames]
    )
    return create_runner(encoder, precision).encode_windows([torch.from_numpy(window)])[0][0]


def compute_min_cosine(a, b):
    """The minimum cosine similarity over the leading axes."""
    a, b = (torch.as_tensor(np.asarray(x), dtype=torch.float64) for x in (a, b))
    assert a.shape == b.shape
    return torch.cosine_similarity(a, b, dim=-1, eps=1e-30).min().item()


def load_photo_window(frames, side):
    return torch.tensor(
        np.stack(load_photo_frames(frames))[None, :, 99 : 99 + side, 99 : 99 + side]
    )


def initialize_nonzero_weights(model):
    """pytorchvideo zero-initializes each block's last batch norm, which would disable the block."""
    torch.manual_seed(0)
    initialize_weights(model, gain=1.5)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm3d):
            nn.init.uniform_(module.weight, 0.5, 1)
            nn.init.uniform_(module.running_mean, -0.1, 0.1)
    return model.eval().requires_grad_(False)
