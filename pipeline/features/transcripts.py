"""The transcript sets of a store, and the text encoder whose vectors compare with their rows."""

from vidground.storage.records import FeatureSet
from vidground.storage.store import Store
from vidground.storage.transcripts import TRANSCRIPT_SET_NAME


def list_transcript_sets(store: Store) -> list[FeatureSet]:
    """Return the sets whose entries have timed text."""
    return [
        feature_set
        for feature_set in store.feature_sets()
        if feature_set.name == TRANSCRIPT_SET_NAME and not feature_set.settings.get("imported")
    ]


def get_query_text_set(transcript_set: FeatureSet) -> FeatureSet:
    """Return the text set that embedded the rows of `transcript_set`. No weights are loaded."""
    # Imported here, since they load torch.
    from vidground.extractors.encoders.huggingface import create_sentence_encoder
    from vidground.pipeline.features.feature_sets import create_feature_set

    encoder = create_sentence_encoder(transcript_set.settings["text_model"])
    text_digest = transcript_set.weights_digest.partition("+")[0]  # Whisper's follows
    return create_feature_set(encoder, text_digest)
