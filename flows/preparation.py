"""Builds the plan and the engine from a flow's parameters, without importing Prefect."""

import math
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import torch

from vidground._core.plugins import is_dotted_path
from vidground.extractors.registry import get_encoder_types, resolve_encoder_name
from vidground.flows.cluster.specs import (
    ANY_GPU_DEVICES,
    ClusterSpec,
    SchedulerClusterSpec,
    SlurmClusterSpec,
    parse_cluster_spec,
)
from vidground.pipeline.extraction.encoder_selection import is_set_id, select_request_encoders
from vidground.pipeline.extraction.engine import BaseEngine, Engine
from vidground.pipeline.extraction.planning import ExtractionPlan, plan_extraction
from vidground.pipeline.extraction.request import ExtractionRequest
from vidground.pipeline.videos import sample_dataset
from vidground.pipeline.videos.discovery import select_shard
from vidground.pipeline.videos.durations import read_durations
from vidground.storage.backends.base import open_backend
from vidground.storage.layout.text_packs import MAX_SENTENCES_PER_PACK
from vidground.storage.store import Store, find_store

MAX_PROBED_VIDEOS = 5000  # beyond the largest files, the order hardly affects the total time


@dataclass
class PreparedExtraction:
    request: ExtractionRequest
    plan: ExtractionPlan
    cluster_spec: ClusterSpec | None
    engine: BaseEngine | None = None

    def start_engine(self) -> BaseEngine | None:
        """Idempotent. Returns None if the plan has no work."""
        if self.engine or not (encoders := self.plan.required_encoders):
            return self.engine
        jobs = self.plan.jobs
        if self.cluster_spec is None:
            self.engine = Engine(self.request, encoders)
            return self.engine
        from vidground.flows.cluster.engine import ClusterEngine

        store = open_backend(self.request.store).location  # absolute: workers have another cwd
        request = replace(self.request, store=store)
        with ThreadPoolExecutor(1) as pool:  # while the workers start
            durations = pool.submit(read_durations, [job.video for job in jobs[:MAX_PROBED_VIDEOS]])
            self.engine = engine = ClusterEngine(
                request, encoders, self.cluster_spec, len(jobs) or _count_packs(self.plan)
            )
            seconds_by_id, _ = durations.result()  # the engine records unreadable videos
        engine.job_costs = {
            job.video.id: seconds_by_id[job.video.id] * len(job.feature_sets)
            for job in jobs
            if job.video.id in seconds_by_id
        }
        jobs.sort(key=lambda job: -engine.job_costs.get(job.video.id, 0))
        return engine

    def close(self) -> None:
        if self.engine:
            self.engine.close()


def prepare_extraction(cluster: str = "auto", **parameters: Any) -> PreparedExtraction:
    """Without videos or annotations, use the sample dataset.

    The default encoders are those of the store's sets, or the sample's if it has none.
    """
    request = ExtractionRequest.parse(**parameters)
    cluster_spec = parse_cluster_spec(
        cluster, torch.cuda.device_count() if request.device in ANY_GPU_DEVICES else 0
    )
    encoders = [spec for text in request.encoders for spec in split_encoder_specs(text)]
    store = find_store(request.store)
    if not (encoders or request.recipe or (store and _has_extracted_set(store))):
        encoders = sample_dataset.ENCODERS
    overrides: dict[str, Any] = {"encoders": encoders}
    if not request.videos and not request.annotations:
        # Validate before writing any file.
        select_request_encoders(replace(request, **overrides), store)
        dataset = sample_dataset.build_sample()
        overrides |= {
            "videos": [dataset.video_directory],
            "annotations": [dataset.annotations_path],
        }
    request = replace(request, **overrides)
    if isinstance(cluster_spec, SlurmClusterSpec):
        request = require_gpu(request) if cluster_spec.gpus else request
    is_remote = isinstance(cluster_spec, SlurmClusterSpec | SchedulerClusterSpec)
    return PreparedExtraction(
        request,
        plan_remote_extraction(request) if is_remote else plan_extraction(request),
        cluster_spec,
    )


def _has_extracted_set(store: Store) -> bool:
    return not all(feature_set.is_imported for feature_set in store.feature_sets())


def plan_remote_extraction(request: ExtractionRequest) -> ExtractionPlan:
    """Plan for other machines, without requiring a GPU on this one."""
    may_use_gpu = re.fullmatch(r"auto|cuda(:\d+)?", request.device)
    return plan_extraction(replace(request, device="cpu") if may_use_gpu else request)


def plan_shards(plan: ExtractionPlan, max_shard_count: int) -> tuple[int, list[int]]:
    """Return a shard count that leaves no shard empty, and the indices of the shards with work."""
    jobs = [*plan.jobs, *plan.collisions]  # the shard of a collision reports it as a failure
    videos = [*plan.completed_videos, *(job.video for job in jobs)]
    shard_count = min(max_shard_count, len(videos) or _count_packs(plan) or 1)
    pending_ids = {job.video.id for job in jobs}
    pending_ids |= {record.video_id for record in plan.changed_records}
    return shard_count, [
        index
        for index in range(shard_count)
        if plan.sentences  # they are hashed over all shards
        or any(video.id in pending_ids for video in select_shard(videos, index, shard_count))
    ]


def _count_packs(plan: ExtractionPlan) -> int:
    return sum(math.ceil(len(s) / MAX_SENTENCES_PER_PACK) for s in plan.sentences.values())


def require_gpu(request: ExtractionRequest) -> ExtractionRequest:
    """A job that was allocated a GPU and cannot use it must fail, not fall back to the CPU."""
    return replace(request, device="cuda") if request.device == "auto" else request


def _is_encoder_name(text: str) -> bool:
    if is_dotted_path(text):  # a class name is capitalized, unlike the suffix of best.pt
        return text.rpartition(".")[2][0].isupper()
    return is_set_id(text) or resolve_encoder_name(text) in get_encoder_types()


def split_encoder_specs(text: str) -> list[str]:
    """`i3d:weights=my best.pt c3d` gives `["i3d:weights=my best.pt", "c3d"]`."""
    specs: list[str] = []
    for separator, token in re.findall(r"(\s*)(\S+)", text):
        if specs and ":" in specs[-1] and not _is_encoder_name(token.partition(":")[0]):
            specs[-1] += separator + token
        else:
            specs.append(token)
    return specs
