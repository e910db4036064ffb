"""Moment retrieval in one video or across a store. See docs/search.md."""

import logging
import os
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from shutil import rmtree
from tempfile import mkdtemp
from typing import TYPE_CHECKING, get_args

from vidground.extractors.registry import parse_encoder
from vidground.extractors.runtime.devices import select_device
from vidground.grounding.inference.zero_shot import resolve_search_set, select_searchable_set
from vidground.grounding.search import ingestion
from vidground.grounding.search.fusion import merge_rankings, validate_modality
from vidground.grounding.search.moments import Coverage, Modality, Moment
from vidground.grounding.search.queries import is_truncated, parse_sentence
from vidground.grounding.search.retrieval import Retriever
from vidground.grounding.search.searched_video import SearchedVideo
from vidground.grounding.search.speech import SpeechRetriever, select_transcript_set
from vidground.grounding.search.visual import RunRetriever, ZeroShotRetriever
from vidground.pipeline.errors import InputError
from vidground.pipeline.extraction.planning import plan_videos
from vidground.pipeline.features.feature_sets import create_feature_set
from vidground.pipeline.features.image_text import is_image_text_set
from vidground.pipeline.videos.ids import match_ids
from vidground.storage.backends.base import PathLike
from vidground.storage.errors import NotStoredError
from vidground.storage.layout.nodes import VIDEOS_NODE
from vidground.storage.layout.versions import list_record_versions
from vidground.storage.records import FeatureSet, VideoRecord
from vidground.storage.store import Selector, Store, StoreLike, open_store
from vidground.storage.transcripts import TRANSCRIPT_SET_NAME

if TYPE_CHECKING:
    from vidground.grounding.inference.grounder import Run

log = logging.getLogger("vidground.search")


class Search:
    """Loads its model once, for any number of queries. Without `run` it is zero-shot.

    `features` selects the set for zero-shot search, if the store has several searchable ones.
    Without `store`, only video files can be searched. With `skip_damaged`, a video with damaged
    rows is left out of a search across the store, with a warning instead of an error.
    """

    def __init__(
        self,
        store: StoreLike | None = None,
        *,
        run: "Run | PathLike | None" = None,
        features: Selector | None = None,
        device: str = "auto",
        skip_damaged: bool = False,
    ) -> None:
        if run is not None and features is not None:
            raise InputError(f"A run reads the features it was trained on. Omit '{features}'.")
        self._store_source, self._selector, self._device = (
            store,
            features,
            str(select_device(device)),
        )
        self._skip_damaged = skip_damaged
        # By store location, since a file's features may be in a temporary store.
        self._visual_retrievers: dict[str, ZeroShotRetriever | RunRetriever] = {}
        self._speech_retrievers: dict[str, SpeechRetriever] = {}
        self._transcript_set: FeatureSet | None = None
        self.run = None
        if run is not None:
            from vidground.grounding.inference.grounder import Run, load_run

            self.run = run if isinstance(run, Run) else load_run(run, device)
            if untrained := [s.id for s in self.run.video_sets if s.untrained]:
                log.warning("%s reads untrained features: %s.", self.run.path, ", ".join(untrained))

    @cached_property
    def store(self) -> Store:
        if self._store_source is None:
            raise InputError("Name a store to search with --store, or a file with --video.")
        return open_store(self._store_source)

    @property
    def has_maps(self) -> bool:
        return self.run is not None and self.run.has_maps

    @property
    def modalities(self) -> tuple[Modality, ...]:
        """What a query matches by default. It is visual if the store has nothing to search."""
        if self._find_transcript_set() is None:
            return ("visual",)
        is_model_named = self.run is not None or self._selector is not None
        if is_model_named or "_visual_sets" in vars(self):
            return get_args(Modality)
        store = self._get_existing_store()
        has_visual_set = store and any(map(is_image_text_set, store.feature_sets()))
        return get_args(Modality) if has_visual_set else ("speech",)

    def describe_model(self) -> str:
        """Describe the model that searches the store. Raises if there is none."""
        self._get_retrievers(None)
        if "visual" not in (modalities := self.modalities):
            return "Speech, from transcripts"
        suffix = ", and transcripts" if "speech" in modalities else ""
        if self.run:
            return f"{self.run.model_name}, trained in {self.run.path}{suffix}"
        return f"Zero-shot, from {self._visual_sets[0].name} features{suffix}"

    def get_coverage(self, within: Modality | None = None) -> Coverage:
        """Count the videos that a search across the store reads, and all stored videos."""
        retrievers = self._get_retrievers(within)
        searched_ids = [set(r.list_video_ids()) - r.skipped_ids for r in retrievers]
        return Coverage(
            len(set().union(*searched_ids)),
            _count_stored_videos(self.store),
            [feature_set for retriever in retrievers for feature_set in retriever.feature_sets],
        )

    def is_truncated(self, sentence: str, within: Modality | None = None) -> bool:
        """Whether a text encoder reads only a prefix of `sentence`."""
        text_sets = chain.from_iterable(r.text_sets for r in self._get_retrievers(within))
        return any(is_truncated(text_set, parse_sentence(sentence)) for text_set in text_sets)

    def refresh(self) -> None:
        """Invalidate cached rows and listings. A search across the store does so when needed."""
        for retriever in (*self._visual_retrievers.values(), *self._speech_retrievers.values()):
            retriever.refresh()

    def find(
        self,
        sentence: str,
        video: PathLike | None = None,
        count: int = 5,
        within: Modality | None = None,
    ) -> list[Moment]:
        """Up to `count` moments, best first: in a video (an id or a file), or else in all.

        They match `within` "visual" or "speech", or by default whichever the store has.
        """
        sentence = parse_sentence(sentence, count)
        if video is not None:
            return self.video(video, within=within).find(sentence, count, within)
        rankings = {
            retriever: retriever.find_in_store(sentence, count, self._skip_damaged)
            for retriever in self._get_retrievers(within)
        }
        if not any(rankings.values()) and not any(r.list_video_ids() for r in rankings):
            raise InputError(f"No video in {self.store.location} has the features to search yet.")
        return merge_rankings(rankings, count)

    def video(
        self, video: PathLike, frame_rate: float | None = None, within: Modality | None = None
    ) -> SearchedVideo:
        """Open a stored video by id, or a file, whose missing features are extracted now.

        A string that is both a stored id and a path is an id. `frame_rate` is for image sequences.
        `within` opens only one modality.
        """
        validate_modality(within)
        name, path = os.fspath(video), Path(video).expanduser()
        if isinstance(video, str) and frame_rate is None and self._has_features(name, within):
            return self.get_stored_video(name, within)
        if name and os.path.lexists(path):
            return self._open_video_file(path, frame_rate, within)
        if self._store_source is None or os.sep in name or not self._has_video(name):
            raise InputError(f"There is no file at {name!r}, and no stored video has that id.")
        return self.get_stored_video(name, within)

    def get_stored_video(self, video_id: str, within: Modality | None = None) -> SearchedVideo:
        """Like `video`, but `video_id` is never interpreted as a path."""
        retrievers, record = self._get_retrievers(within), self.store.get_video_record(video_id)
        if available := [retriever for retriever in retrievers if retriever.has_video(video_id)]:
            return self._create_video(available, video_id, record)
        if not record:
            stored_ids = chain.from_iterable(retriever.list_video_ids() for retriever in retrievers)
            stored_id = match_ids([video_id], stored_ids, paths=self.store).get(video_id)
            if available := [r for r in retrievers if stored_id in r.list_video_ids()]:
                assert stored_id is not None
                return self._create_video(
                    available, stored_id, self.store.get_video_record(stored_id)
                )
            if not self._has_video(video_id):
                raise NotStoredError(f"No stored video has the id {video_id!r}.")
        sets = " and ".join(str(s) for retriever in retrievers for s in retriever.feature_sets)
        hint = f"Pass its file, {record.path}, to extract them" if record else "Add them first"
        failure = f" It failed: {record.failure}." if record and record.failure else ""
        raise NotStoredError(f"{video_id!r} lacks the features of {sets}.{failure} {hint}.")

    @cached_property
    def _visual_sets(self) -> list[FeatureSet]:
        if not self.run:
            return [select_searchable_set(self.store, self._selector)]
        store = self._get_existing_store()  # it may have exported and imported copies of the sets
        return [(store and store.find_equivalent_set(s)) or s for s in self.run.video_sets]

    @cached_property
    def _temporary_store(self) -> Store:
        directory = mkdtemp(prefix="vidground-search-")
        weakref.finalize(self, rmtree, directory, ignore_errors=True)
        return open_store(directory, create=True)

    def _find_transcript_set(self) -> FeatureSet | None:
        if self._transcript_set is None and (store := self._get_existing_store()):
            self._transcript_set = select_transcript_set(store)
        return self._transcript_set

    def _list_required_sets(self, modality: Modality) -> list[FeatureSet]:
        """The feature sets that a video needs in order to be searched by `modality`."""
        if modality == "visual":
            return self._visual_sets
        if transcript_set := self._find_transcript_set():
            return [transcript_set]
        raise NotStoredError(
            f"Speech search needs transcripts, and {self.store.location} has none. "
            f"Add them with `vidground extract -e {TRANSCRIPT_SET_NAME}`."
        )

    def _get_retrievers(
        self, within: Modality | None, store: Store | None = None
    ) -> list[Retriever]:
        validate_modality(within)
        store = store or self.store
        return [
            self._get_visual_retriever(store)
            if modality == "visual"
            else self._get_speech_retriever(store)
            for modality in ([within] if within else self.modalities)
        ]

    def _get_visual_retriever(self, store: Store) -> Retriever:
        if store.location not in self._visual_retrievers:
            self._visual_retrievers[store.location] = (
                RunRetriever(store, self.run)
                if self.run
                else ZeroShotRetriever(store, self._visual_sets[0], self._device)
            )
        return self._visual_retrievers[store.location]

    def _get_speech_retriever(self, store: Store) -> Retriever:
        if store.location not in self._speech_retrievers:
            [transcript_set] = self._list_required_sets("speech")
            retriever = SpeechRetriever(store, transcript_set, self._device)
            self._speech_retrievers[store.location] = retriever
        return self._speech_retrievers[store.location]

    def _create_video(
        self, retrievers: Sequence[Retriever], stored_id: str, record: VideoRecord | None
    ) -> SearchedVideo:
        visual = [r for r in retrievers if isinstance(r, ZeroShotRetriever | RunRetriever)]
        speech = [r for r in retrievers if isinstance(r, SpeechRetriever)]
        return SearchedVideo(next(iter(visual), None), next(iter(speech), None), stored_id, record)

    def _get_existing_store(self) -> Store | None:
        with suppress(NotStoredError):
            return None if self._store_source is None else self.store
        return None

    def _has_video(self, video_id: str) -> bool:
        """Whether the store has a record or any features of `video_id`."""
        sets = [
            feature_set for feature_set in self.store.feature_sets() if feature_set.kind == "video"
        ]
        stored_ids = chain(self.store.list_video_records(), *map(self.store.video_ids, sets))
        return bool(match_ids([video_id], stored_ids))

    def _has_features(self, video_id: str, within: Modality | None) -> bool:
        """Whether `video_id` is stored with all sets of any selected modality."""
        for modality in [within] if within else self.modalities:
            with suppress(NotStoredError):
                store = self._get_existing_store()
                if store and all(
                    store.entry(s, video_id) for s in self._list_required_sets(modality)
                ):
                    return True
        return False

    def _open_video_file(
        self, path: Path, frame_rate: float | None, within: Modality | None
    ) -> SearchedVideo:
        video, store = ingestion.find_single_video(path, frame_rate), self._get_existing_store()
        video = ingestion.identify_video(video, store)
        record = video.cached_record
        assert record
        modalities = [within] if within else self.modalities
        if "visual" in modalities and not self.run and "_visual_sets" not in vars(self):
            self._visual_sets = [resolve_search_set(store, self._selector)]
        if "speech" in modalities and self._find_transcript_set() is None:
            self._transcript_set = create_feature_set(parse_encoder(TRANSCRIPT_SET_NAME))
        # A run may read the transcript set too.
        sets = list(dict.fromkeys(chain.from_iterable(map(self._list_required_sets, modalities))))
        plan = plan_videos([video], sets, store)
        if store and ingestion.is_served(store, video, plan):
            return self._create_video(self._get_retrievers(within, store), video.id, record)
        ingestion.validate_extractable(video, sets)
        if store is None and isinstance(self._store_source, str | os.PathLike):
            store = open_store(self._store_source, create=True)
        if store is None or not ingestion.can_add_video(store, video, plan):
            # Use the digest as the id, since files in two directories may share an id.
            store, video = self._temporary_store, replace(video, id=str(record.digest)[:16])
            plan = plan_videos([video], sets, store)
        if not ingestion.is_served(store, video, plan):
            ingestion.run_video_plan(store, video, plan, self._device)
            self.refresh()
        return self._create_video(self._get_retrievers(within, store), video.id, record)


def _count_stored_videos(store: Store) -> int:
    """Count the videos that have a record or an entry in any set, without reading them."""
    parents = [VIDEOS_NODE, *(s.id for s in store.feature_sets() if s.kind == "video")]
    return len({name for parent in parents for name in list_record_versions(store.backend, parent)})
