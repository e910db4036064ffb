"""Resolution of a selector string to one feature set."""

import json
from collections.abc import Sequence

from vidground._core.spec_parser import parse_spec
from vidground.storage.errors import NotStoredError, StoreError
from vidground.storage.records import FeatureKind, FeatureSet


def select_feature_set(
    feature_sets: Sequence[FeatureSet], selector: str, kind: FeatureKind | None
) -> FeatureSet:
    """Return the one set that `selector` matches: a name, an id, or `name:key=value,...`.

    Names and ids are case-insensitive, but a match with equal case takes precedence. For text,
    `siglip` also matches `siglip-text`, the other tower of the same model.
    """
    name, settings = parse_spec(selector, StoreError)
    names = {name, f"{name}-text"} if kind == "text" else {name}
    candidates = [candidate for candidate in feature_sets if kind in (None, candidate.kind)]
    lower_case_names = set(map(str.lower, names))
    matches = [
        candidate
        for candidate in candidates
        if (candidate.name.lower() in lower_case_names or candidate.id.lower() == name.lower())
        and all(_has_setting(candidate, key, text) for key, text in settings.items())
    ]
    matches = [match for match in matches if match.name in names or match.id == name] or matches
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise StoreError(
            f"{selector!r} matches {len(matches)} feature sets. "
            f"Select one by its id:{format_feature_sets(matches)}"
        )
    noun = f"{kind} feature set" if kind else "feature set"
    hint = (
        f"It has:{format_feature_sets(candidates)}"
        if candidates
        else "Create one with `vidground extract`."
    )
    raise NotStoredError(f"The store has no {noun} {selector!r}. {hint}")


def _has_setting(candidate: FeatureSet, key: str, text: str) -> bool:
    value = {**candidate.settings, "weights": candidate.weights, "dtype": candidate.dtype}.get(key)
    try:
        return bool(value == text or value == json.loads(text))
    except ValueError:
        return False


def format_feature_sets(feature_sets: Sequence[FeatureSet]) -> str:
    return "".join(
        f"\n  {feature_set}  {feature_set.settings_text}" for feature_set in feature_sets
    )


def describe_second_set(new_set: FeatureSet, stored_sets: Sequence[FeatureSet]) -> str | None:
    """Return how `new_set` differs from the stored sets of its name, if it would add to them."""
    same_name_sets = [stored for stored in stored_sets if stored.name == new_set.name]
    if not same_name_sets or new_set in same_name_sets:
        return None
    differences = " or ".join(
        f"{stored.id} ({new_set.describe_differences(stored)})" for stored in same_name_sets
    )
    return (
        f"This creates another set named {new_set.name}, {new_set.id}, since it does not match "
        f"the stored {differences}. Commands will then need a set's id in place of the name."
    )
