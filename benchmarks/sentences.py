"""Sentences per second, against a baseline transformers loop over an annotation file in file order.

python -m benchmarks.sentences ANNOTATIONS [--encoder bert] [--count N]
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import typer
from transformers import AutoModel, AutoTokenizer

from vidground.cli.console import print_stdout, print_table
from vidground.extractors.huggingface.loading import translate_loading_errors
from vidground.extractors.registry import parse_encoder
from vidground.extractors.runtime.devices import select_device
from vidground.extractors.runtime.runner import Runner
from vidground.pipeline.annotations import read_annotations

BASELINE_BATCH_SIZE = 32


def encode_with_transformers(
    model: Any, tokenizer: Any, sentences: list[str]
) -> list[tuple[Any, Any]]:
    encoded = []
    for offset in range(0, len(sentences), BASELINE_BATCH_SIZE):
        batch = sentences[offset : offset + BASELINE_BATCH_SIZE]
        inputs = tokenizer(batch, padding=True, truncation=True, return_tensors="pt")
        with torch.inference_mode():
            states = model(**inputs.to(model.device)).last_hidden_state.cpu()
        for state, mask in zip(states, inputs.attention_mask.bool().cpu(), strict=True):
            encoded.append((state[mask], state[mask].mean(0)))
    return encoded


def encode_with_runner(runner: Runner, sentences: list[str]) -> list[tuple[Any, Any]]:
    distinct = sorted(set(sentences), key=len)  # the order that extraction uses
    encoded = dict(zip(distinct, runner.encode_sentences(distinct), strict=True))
    return [encoded[sentence] for sentence in sentences]


def main(
    annotations: Path,
    encoder: str = "bert",
    count: int | None = None,
    device: str = "auto",
) -> None:
    """vidground encodes a repeated sentence once. "Without repeats" excludes that gain."""
    sentences = [query.sentence for query in read_annotations(annotations).queries]
    sentences, text_encoder, selected_device = (
        sentences[:count],
        parse_encoder(encoder),
        select_device(device),
    )
    with translate_loading_errors(directory := text_encoder.fetch_weight_files()[0].parent):
        model, tokenizer = (
            AutoModel.from_pretrained(directory),
            AutoTokenizer.from_pretrained(directory),
        )
    implementations: dict[str, Callable[[list[str]], list[tuple[Any, Any]]]] = {
        "baseline, float32": partial(encode_with_transformers, model.to(selected_device), tokenizer)
    }
    for runner in (
        Runner(text_encoder, selected_device, "float32"),
        Runner(text_encoder, selected_device, "auto"),
    ):
        implementations[f"vidground, {runner.provenance['precision']}"] = partial(
            encode_with_runner, runner
        )

    rates, pooled = {}, {}
    for name, encode in implementations.items():
        encode(sentences[:8])
        start_seconds = time.perf_counter()
        encoded = encode(sentences)
        rates[name] = len(sentences) / (time.perf_counter() - start_seconds)
        pooled[name] = torch.stack([torch.as_tensor(vector) for _, vector in encoded])

    baseline, distinct_fraction = next(iter(implementations)), len(set(sentences)) / len(sentences)
    print_stdout(
        f"{encoder}, {len(sentences)} sentences, {distinct_fraction:.0%} of them distinct, "
        f"on {selected_device}"
    )
    print_table(
        ["Loop", "Sentences/s", "Speed-up", "Without repeats", "Lowest cosine"],
        [
            [
                name,
                f"{rate:.0f}",
                f"{rate / rates[baseline]:.1f}x",
                f"{1 if name == baseline else rate / rates[baseline] * distinct_fraction:.1f}x",
                f"{torch.cosine_similarity(pooled[name], pooled[baseline]).min():.5f}",
            ]
            for name, rate in rates.items()
        ],
    )


if __name__ == "__main__":
    typer.run(main)
