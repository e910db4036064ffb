"""Video feature sets whose encoder also embeds sentences in the same space."""

from vidground.extractors.base import Encoder
from vidground.extractors.registry import create_encoder, get_encoder_types
from vidground.pipeline.features.feature_sets import create_feature_set
from vidground.storage.records import FeatureSet


def has_text_tower(feature_set: FeatureSet) -> bool:
    encoder_type = get_encoder_types().get(feature_set.name, Encoder)
    return (
        encoder_type.get_paired_encoders is not Encoder.get_paired_encoders
        and not feature_set.settings.get("imported")
    )


def is_image_text_set(feature_set: FeatureSet) -> bool:
    """Whether the set's rows are embeddings of frames that can be compared with a sentence's."""
    return has_text_tower(feature_set) and not feature_set.untrained


def get_paired_text_set(video_set: FeatureSet) -> FeatureSet:
    """Return the text tower's set for the weights of `video_set`, stored or not."""
    weight_settings = {"weights": video_set.weights, "dtype": video_set.dtype}
    [tower] = create_encoder(
        video_set.name, video_set.settings | weight_settings
    ).get_paired_encoders()
    return create_feature_set(tower, video_set.weights_digest)
