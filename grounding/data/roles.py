"""Assignment of feature sets to a model's input roles."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from vidground.grounding.models.pyramid.settings import IMAGE_TEXT, PAIRED_TEXT
from vidground.grounding.models.settings import SENTENCE, VIDEO, FeatureRoles
from vidground.pipeline.errors import InputError
from vidground.pipeline.features.image_text import get_paired_text_set, is_image_text_set
from vidground.pipeline.features.text import TextFeatureProvider
from vidground.storage.records import FeatureKind, FeatureSet
from vidground.storage.store import Selector, Store

log = logging.getLogger("vidground.training")

# These have dedicated roles, and fill the main role only if selected explicitly.
AUXILIARY_ENCODERS = ("concepts", "ade20k", "verb-object")
# These fill the main role by default only in a store that has no visual set.
SPEECH_ENCODERS = ("whisper", "transcript")

# A spec is a FeatureSet, `SELECTOR` or `ROLE=SELECTOR`. A mapping's keys are roles.
FeatureSpecs = Selector | Sequence[Selector] | Mapping[str, Selector | Sequence[Selector]]


def select_video_sets(
    store: Store, roles: FeatureRoles, specs: FeatureSpecs
) -> dict[str, list[FeatureSet]]:
    """Return the stored sets of each role, which the model concatenates."""

    def get_stored_set(selector: Selector) -> FeatureSet:
        # By id, since the store does not check that it has a FeatureSet object.
        return store.get_feature_set(
            selector if isinstance(selector, str) else selector.id, "video"
        )

    sets = {
        role: list(map(get_stored_set, selectors))
        for role, selectors in _assign_roles(store, "video", roles.video, VIDEO, specs).items()
    }
    if IMAGE_TEXT in roles.video and IMAGE_TEXT not in sets:
        sets |= _select_image_text_set(store, sets[VIDEO], is_explicit=bool(specs))
    return sets


def _select_image_text_set(
    store: Store, main_sets: Sequence[FeatureSet], is_explicit: bool
) -> dict[str, list[FeatureSet]]:
    """Take one of `main_sets`, or unless they are explicit, a set that has all their videos."""
    for candidate in filter(is_image_text_set, main_sets if is_explicit else store.feature_sets()):
        if candidate in main_sets or {*store.video_ids(candidate)} >= {
            *store.video_ids(main_sets[0])
        }:
            return {IMAGE_TEXT: [candidate]}
    return {}


def select_text_sources(
    store: Store,
    roles: FeatureRoles,
    specs: FeatureSpecs,
    device: str,
    image_text_sets: Sequence[FeatureSet] = (),
) -> dict[str, TextFeatureProvider]:
    """The text tower of `image_text_sets` fills PAIRED_TEXT, unless it fills SENTENCE already."""
    sources = {}
    for role, selectors in _assign_roles(store, "text", roles.text, SENTENCE, specs).items():
        if len(selectors) > 1:
            names = list(map(str, selectors))
            raise InputError(f"The role {role!r} takes one text feature set, not {names}.")
        sources[role] = TextFeatureProvider(store, selectors[0], device)
    if image_text_sets and PAIRED_TEXT not in sources:
        if len(image_text_sets) > 1 or not is_image_text_set(image_text_sets[0]):
            raise InputError(
                f"The role {IMAGE_TEXT!r} takes one set with a text tower, not "
                f"{'+'.join(map(str, image_text_sets))}. To pair other features, pass "
                f"--text-features {PAIRED_TEXT}=NAME."
            )
        if (paired_set := get_paired_text_set(image_text_sets[0])) != sources[SENTENCE].feature_set:
            sources[PAIRED_TEXT] = TextFeatureProvider(store, paired_set, device)
    return sources


def _assign_roles(
    store: Store, kind: FeatureKind, defaults: dict[str, str], main_role: str, specs: FeatureSpecs
) -> dict[str, Sequence[Selector]]:
    """Return each role's selectors: those in `specs`, or else its default encoder if stored.

    `main_role` falls back to the store's only set of this `kind`. Other roles are omitted.
    """
    selected = group_specs_by_role(specs, main_role)
    _validate_selection(selected, defaults, kind)
    stored_sets = [feature_set for feature_set in store.feature_sets() if feature_set.kind == kind]
    selectors_by_role: dict[str, Sequence[Selector]] = {}
    for role, name in defaults.items():
        if role in (IMAGE_TEXT, PAIRED_TEXT) and role not in selected:
            continue  # these depend on the other roles' sets
        if role in selected or any(feature_set.name == name for feature_set in stored_sets):
            selectors_by_role[role] = selected.get(role, [name])
        elif role == main_role:
            candidates = [s for s in stored_sets if s.name not in AUXILIARY_ENCODERS]
            visual_ids = [s.id for s in candidates if s.name not in SPEECH_ENCODERS]
            candidate_ids = visual_ids or [s.id for s in candidates]
            if len(candidate_ids) > 1 and kind == "video":
                raise InputError(
                    f"The store has no {name!r}. Choose with --video-features: "
                    f"{', '.join(candidate_ids)}."
                )
            selectors_by_role[role] = candidate_ids if len(candidate_ids) == 1 else [name]
        else:
            log.warning(
                "The role %r is empty. To fill it, extract %s or pass --%s-features %s=NAME.",
                *(role, name, kind, role),
            )
    return selectors_by_role


def group_specs_by_role(specs: FeatureSpecs, main_role: str) -> dict[str, list[Selector]]:
    """Return the distinct selectors of each role. A spec without a role has `main_role`."""
    selected: dict[str, list[Selector]] = defaultdict(list)
    for default_role, group in (
        specs if isinstance(specs, Mapping) else {main_role: specs}
    ).items():
        for spec in dict.fromkeys([group] if isinstance(group, Selector) else group):
            match = isinstance(spec, str) and re.fullmatch(r"([\w-]+)=(.*)", spec)  # not i3d:fps=32
            role, selector = match.groups() if match else (default_role, spec)
            selected[role].append(selector)
    return dict(selected)


def _validate_selection(
    selected: Mapping[str, Sequence[Selector]], roles: Collection[str], kind: FeatureKind
) -> None:
    for role, selectors in selected.items():
        if role not in roles:
            raise InputError(
                f"Cannot use the {kind} features '{selectors[0]}': with these settings the model "
                f"has no role {role!r}. Its {kind} roles are: {', '.join(roles) or 'none'}."
            )
        for selector in selectors:
            if isinstance(selector, FeatureSet) and selector.kind != kind:
                raise InputError(f"The role {role!r} takes {kind} features, not {selector}.")
