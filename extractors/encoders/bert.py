"""BERT-style encoders: the last layer's token features, and a pooled sentence vector."""

from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from vidground.extractors.huggingface.architectures import TEXT, supports_task, validate_family
from vidground.extractors.huggingface.loading import (
    load_config,
    load_model,
    translate_loading_errors,
)
from vidground.extractors.huggingface.sentences import (
    SentenceNetwork,
    SentenceTokenizer,
    TokenizedTextEncoder,
)
from vidground.extractors.weights.hub import HubModel

MAX_TOKENS = 512


def _select_model_class(config: Any) -> Any:
    import transformers

    if supports_task(config, "TEXT_ENCODING"):  # for T5, this loads only the encoder
        return transformers.AutoModelForTextEncoding
    return transformers.AutoModel


class TransformerText(TokenizedTextEncoder):
    width = 768

    pooling: Literal["mean", "cls"] = Field(
        default="mean", description="mean counts [CLS] and [SEP]"
    )

    def load_tokenizer(self, directory: Path) -> SentenceTokenizer:
        config = load_config(directory)
        validate_family(config, TEXT, directory)
        with translate_loading_errors(directory), torch.device("meta"):
            model = _select_model_class(config).from_config(config, trust_remote_code=False)
        # RoBERTa-style models number positions from `padding_idx` + 1.
        position_embeddings = getattr(
            getattr(model, "embeddings", None), "position_embeddings", None
        )
        padding_index = getattr(position_embeddings, "padding_idx", None)
        position_offset = 0 if padding_index is None else padding_index + 1
        position_count = getattr(config, "max_position_embeddings", MAX_TOKENS) - position_offset
        return SentenceTokenizer(directory, min(position_count, MAX_TOKENS))

    def build_network(self, files: list[Path]) -> nn.Module:
        directory = files[0].parent
        tokenizer = self.load_tokenizer(directory)
        model_class = _select_model_class(load_config(directory))
        model = load_model(model_class, directory, optional_key_prefix="pooler.")
        return SentenceNetwork(model, tokenizer, self._encode_tokens)

    def get_extra_inputs(self, token_ids: Tensor) -> dict[str, Tensor]:
        return {}

    def _encode_tokens(self, model: Any, token_ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        output = model(input_ids=token_ids, attention_mask=mask, **self.get_extra_inputs(token_ids))
        tokens = output.last_hidden_state.float()
        if self.pooling == "cls":
            return tokens, tokens[:, 0]
        return tokens, (tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class DistilBert(TransformerText):
    name = "distilbert"
    summary = "DistilBERT base, uncased; 768-d"
    default_weights = HubModel("distilbert/distilbert-base-uncased", "Apache-2.0")


class Bert(TransformerText):
    name = "bert"
    summary = "BERT base, uncased; 768-d"
    default_weights = HubModel("google-bert/bert-base-uncased", "Apache-2.0")

    token_type: int = Field(
        default=0, ge=0, le=1, description="segment id of every token; MML uses 1"
    )

    def get_extra_inputs(self, token_ids: Tensor) -> dict[str, Tensor]:
        return {"token_type_ids": torch.full_like(token_ids, self.token_type)}


class Roberta(TransformerText):
    name = "roberta"
    summary = "RoBERTa base; 768-d"
    default_weights = HubModel("FacebookAI/roberta-base", "MIT")
