import numpy as np
import transformers

from tests.support.tiny_models import (
    compute_min_cosine,
    create_runner,
    encode_frames,
    fetch_model_directory,
    load_photo_frames,
)
from vidground.extractors.registry import parse_encoder

SENTENCES = ["A cup of espresso on a saucer", "Apply rosé blush, then blend it. 眼影", "dog"]


def test_siglip_matches_transformers():
    encoder, frames = parse_encoder("siglip"), load_photo_frames(1)
    directory = fetch_model_directory(encoder)
    processor = transformers.AutoProcessor.from_pretrained(directory)
    inputs = processor(text=SENTENCES, images=frames, padding="max_length", return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(directory).requires_grad_(False)(**inputs)
    row = encode_frames(encoder, frames, "auto")
    (tower,) = encoder.get_paired_encoders()
    pooled = np.stack([p for _, p in create_runner(tower, "auto").encode_sentences(SENTENCES)])
    assert compute_min_cosine(row, expected.image_embeds[0]) > 0.999
    assert compute_min_cosine(pooled, expected.text_embeds) > 0.999
    assert np.argmax([compute_min_cosine(row, vector) for vector in pooled]) == 0
