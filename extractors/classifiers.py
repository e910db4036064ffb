"""Class probabilities from stored rows. Label files are downloaded and cached like weights."""

import csv
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from vidground.extractors.weights.sources import Download

# Karpathy et al., CVPR 2014; CC BY 3.0
SPORTS_1M = Download(
    "https://raw.githubusercontent.com/gtoderici/sports-1m-dataset/"
    "a035faa1aa89272ab40f2083d2e1c0755ebf823d/labels.txt",
    git_blob="f285c342f926a3fbfd12f1642fea34934c1187a9",
)
# MIT CSAIL Computer Vision; BSD-3-Clause
ADE20K = Download(
    "https://raw.githubusercontent.com/CSAILVision/semantic-segmentation-pytorch/"
    "8f27c9b97d2ca7c6e05333d5766d144bf7d8c31b/data/object150_info.csv",
    git_blob="8b34d8f3874a38b96894863c5458a7c3c2b0e2e6",
)
LABELS_BY_ENCODER = {"c3d": SPORTS_1M, "ade20k": ADE20K}  # other classifiers need no download


@dataclass(frozen=True)
class Classifier:
    """`compute_probabilities` maps stored rows, as float32 (T, D), to (T, len(labels))."""

    labels: Sequence[str]
    compute_probabilities: Callable[[Tensor], Tensor]

    @classmethod
    def from_logits(cls, labels: Sequence[str], head: Callable[[Tensor], Tensor]) -> Self:
        return cls(labels, lambda rows: head(rows).softmax(-1))


def load_kinetics400_labels() -> list[str]:
    from torchvision.models.video import R2Plus1D_18_Weights

    return list(R2Plus1D_18_Weights.KINETICS400_V1.meta["categories"])


def load_sports1m_labels() -> list[str]:
    return SPORTS_1M.fetch_file(alternative_hint="").read_text("utf-8").splitlines()


def load_ade20k_labels() -> list[str]:
    """Semicolons in `Name` separate both synonyms and words, so the first 3 items are joined."""
    rows = csv.DictReader(ADE20K.fetch_file(alternative_hint="").read_text("utf-8").splitlines())
    return [" ".join(dict.fromkeys(row["Name"].split(";")[:3])) for row in rows]
