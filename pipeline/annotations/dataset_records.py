"""The JSON objects of the published benchmark annotations, and the queries in each."""

import statistics
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints

from vidground.pipeline.annotations.records import RawQuery
from vidground.pipeline.annotations.timestamps import parse_time
from vidground.pipeline.errors import InputError

DIDEMO_SEGMENT_SECONDS = 5.0


def _parse_seconds(value: object) -> float:
    try:
        return parse_time(value)
    except InputError as error:
        raise ValueError(str(error)) from None  # pydantic adds the field's name to a ValueError


_Time = Annotated[float, BeforeValidator(_parse_seconds)]
_Id = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class _JsonObject(BaseModel):
    model_config = ConfigDict(
        coerce_numbers_to_str=True, allow_inf_nan=False, extra="allow", defer_build=True
    )

    def get_fields(self) -> dict[str, Any]:
        """Return the items that the class does not declare."""
        return self.model_extra or {}


class DatasetRecord(_JsonObject):
    """One JSON object of a dataset format, which is detected by its `required_keys`."""

    format: ClassVar[str]
    required_keys: ClassVar[set[str]]
    split_field: ClassVar[str | None] = None  # if one published file has several splits

    def iter_queries(self, location: str) -> Iterator[RawQuery]:
        """Yield the record's queries."""
        raise NotImplementedError


class _Step(_JsonObject):
    startime: _Time
    endtime: _Time
    caption: str
    query_idx: _Id | None = None


class _YouMakeupVideo(DatasetRecord):
    format = "YouMakeup"
    required_keys: ClassVar = {"video_id", "step"}
    video_id: _Id
    step: dict[int, _Step]
    duration: _Time | None = None

    def iter_queries(self, location: str) -> Iterator[RawQuery]:
        for number, step in sorted(self.step.items()):
            spans = ((step.startime, step.endtime),)
            yield RawQuery(
                f"{location}, step {number}",
                self.video_id,
                step.caption,
                spans,
                self.duration,
                step.query_idx,
                self.get_fields() | step.get_fields(),
            )


class _YouMakeupTestQuery(DatasetRecord):
    format = "YouMakeup test queries"
    required_keys: ClassVar = {"query_idx", "video_id", "video_title", "caption"}
    query_idx: _Id
    video_id: _Id
    caption: str
    video_duration: _Time | None = None

    def iter_queries(self, location: str) -> Iterator[RawQuery]:
        yield RawQuery(
            location,
            self.video_id,
            self.caption,
            (),
            self.video_duration,
            self.query_idx,
            self.get_fields(),
        )


class _QVHighlightsQuery(DatasetRecord):
    format = "QVHighlights"
    required_keys: ClassVar = {"qid", "vid", "query"}
    qid: _Id
    vid: _Id
    query: str
    duration: _Time | None = None
    relevant_windows: tuple[tuple[_Time, _Time], ...] | None = None

    def iter_queries(self, location: str) -> Iterator[RawQuery]:
        yield RawQuery(
            location,
            self.vid,
            self.query,
            self.relevant_windows or (),
            self.duration,
            self.qid,
            self.get_fields(),
        )


class _ActivityNetVideo(DatasetRecord):
    format = "ActivityNet Captions"
    required_keys: ClassVar = {"sentences"}
    video_id: _Id
    sentences: list[str]
    timestamps: list[tuple[_Time, _Time]]
    duration: _Time | None = Field(
        None, validation_alias=AliasChoices("duration", "video_duration")
    )
    query_idx: _Id | None = None

    def iter_queries(self, location: str) -> Iterator[RawQuery]:
        if self.query_idx and self.timestamps == [(3, 5)]:
            raise InputError(
                f"{location}: this is DPTMO's copy of the YouMakeup test queries, whose video ids "
                "and [3, 5] spans are placeholders. Use MTVG_test.json instead."
            )
        return self._iter_sentence_queries(location, 1.0, self.duration)

    def _iter_sentence_queries(
        self, location: str, units_per_second: float, duration_seconds: float | None
    ) -> Iterator[RawQuery]:
        if len(self.sentences) != len(self.timestamps):
            raise InputError(
                f"{location}: there are {len(self.sentences)} sentences but "
                f"{len(self.timestamps)} timestamps. Give each sentence one [start, end]."
            )
        # A list could describe either the video or each of its sentences.
        fields = {key: value for key, value in self.get_fields().items() if type(value) is not list}
        for number, (sentence, (start, end)) in enumerate(
            zip(self.sentences, self.timestamps, strict=True), 1
        ):
            spans = ((start / units_per_second, end / units_per_second),)
            yield RawQuery(
                f"{location}, sentence {number}",
                self.video_id,
                sentence,
                spans,
                duration_seconds,
                fields=fields,
            )


class _TacosVideo(_ActivityNetVideo):
    """As ActivityNet Captions, with times counted in frames."""

    format = "TACoS"
    required_keys: ClassVar = {"sentences", "fps", "num_frames"}
    fps: float = Field(gt=0)
    num_frames: float = Field(gt=0)

    def iter_queries(self, location: str) -> Iterator[RawQuery]:
        if self.duration is not None:
            raise InputError(
                f"{location}: it has both 'duration' and 'num_frames', so its timestamps could be "
                "seconds or frames. Remove 'num_frames' for seconds, or 'duration' for frames."
            )
        return self._iter_sentence_queries(location, self.fps, self.num_frames / self.fps)


class _Ego4dQuery(_JsonObject):
    query: str | None = None
    clip_start_sec: _Time | None = None
    clip_end_sec: _Time | None = None


class _Ego4dAnnotation(_JsonObject):
    annotation_uid: _Id
    language_queries: list[_Ego4dQuery]


class _Ego4dClip(_JsonObject):
    clip_uid: _Id
    clip_start_sec: _Time = 0
    clip_end_sec: _Time | None = None
    annotations: list[_Ego4dAnnotation]


class _Ego4dVideo(DatasetRecord):
    """Each clip is a video with its own times, as in the official scorer."""

    format = "Ego4D NLQ"
    required_keys: ClassVar = {"video_uid", "clips"}
    video_uid: _Id
    clips: list[_Ego4dClip]

    def iter_queries(self, location: str) -> Iterator[RawQuery]:
        for clip in self.clips:
            duration_seconds = clip.clip_end_sec and clip.clip_end_sec - clip.clip_start_sec
            for annotation in clip.annotations:
                for index, query in enumerate(annotation.language_queries):
                    query_id = format_ego4d_query_id(annotation.annotation_uid, index)
                    start, end = query.clip_start_sec, query.clip_end_sec
                    if (start is None) != (end is None):
                        raise InputError(
                            f"query {query_id!r}: it needs both 'clip_start_sec' and "
                            "'clip_end_sec', or neither for an unlabelled query."
                        )
                    yield RawQuery(
                        f"query {query_id!r}",
                        clip.clip_uid,
                        query.query or "",
                        () if start is None or end is None else ((start, end),),
                        duration_seconds,
                        query_id,
                        {"video_uid": self.video_uid} | query.get_fields(),
                    )


def format_ego4d_query_id(annotation_uid: object, query_index: object) -> str:
    return f"{annotation_uid}_{query_index}"


class _MadQuery(DatasetRecord):
    """The official baselines train and score on `ext_timestamps`, not on `timestamps`."""

    format = "MAD"
    required_keys: ClassVar = {"movie", "ext_timestamps"}
    query_id: _Id | None = None
    movie: _Id
    sentence: str
    ext_timestamps: tuple[_Time, _Time]
    movie_duration: _Time | None = None

    def iter_queries(self, location: str) -> Iterator[RawQuery]:
        yield RawQuery(
            location,
            self.movie,
            self.sentence,
            (self.ext_timestamps,),
            self.movie_duration,
            self.query_id,
            self.get_fields(),
        )


_SegmentIndex = Annotated[int, Field(ge=0, lt=1_000_000)]


class _DidemoQuery(DatasetRecord):
    """`times` has each annotator's first and last segment. The most frequent is the true span."""

    format = "DiDeMo"
    required_keys: ClassVar = {"annotation_id", "times"}
    annotation_id: _Id
    video: _Id
    description: str
    times: list[tuple[_SegmentIndex, _SegmentIndex]] = Field(min_length=1)
    num_segments: _SegmentIndex | None = None

    def iter_queries(self, location: str) -> Iterator[RawQuery]:
        spans = tuple(
            (first * DIDEMO_SEGMENT_SECONDS, (last + 1) * DIDEMO_SEGMENT_SECONDS)
            for first, last in self.times
        )
        yield RawQuery(
            location,
            self.video,
            self.description,
            (statistics.mode(spans),),
            self.num_segments and self.num_segments * DIDEMO_SEGMENT_SECONDS,
            self.annotation_id,
            self.get_fields(),
            spans,
        )


class _TvrQuery(DatasetRecord):
    format = "TVR"
    required_keys: ClassVar = {"desc_id"}
    desc_id: _Id
    desc: str
    vid_name: _Id | None = None
    duration: _Time | None = None
    ts: tuple[_Time, _Time] | None = None

    def iter_queries(self, location: str) -> Iterator[RawQuery]:
        if self.vid_name is None:
            raise InputError(
                f"{location}: there is no 'vid_name'. TVR's test-public split withholds each "
                "query's video, so use tvr_val_release.jsonl."
            )
        spans = (self.ts,) if self.ts else ()
        yield RawQuery(
            location,
            self.vid_name,
            self.desc,
            spans,
            self.duration,
            self.desc_id,
            self.get_fields(),
        )


class _YouCook2Segment(_JsonObject):
    segment: tuple[_Time, _Time]
    sentence: str


class _YouCook2Video(DatasetRecord):
    format = "YouCook2"
    required_keys: ClassVar = {"video_id", "annotations"}
    split_field = "subset"
    video_id: _Id
    duration: _Time | None = None
    annotations: list[_YouCook2Segment]

    def iter_queries(self, location: str) -> Iterator[RawQuery]:
        for number, item in enumerate(self.annotations, 1):
            yield RawQuery(
                f"{location}, segment {number}",
                self.video_id,
                item.sentence,
                (item.segment,),
                self.duration,
                fields=self.get_fields() | item.get_fields(),
            )


RECORD_TYPES: tuple[type[DatasetRecord], ...] = (
    _YouMakeupVideo,
    _YouMakeupTestQuery,
    _QVHighlightsQuery,
    _TacosVideo,
    _ActivityNetVideo,
    _Ego4dVideo,
    _MadQuery,
    _DidemoQuery,
    _TvrQuery,
    _YouCook2Video,
)
