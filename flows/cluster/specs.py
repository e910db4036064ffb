"""Cluster specifications: `none`, `local`, a scheduler's address, or `slurm:jobs=8`."""

import re
from collections.abc import Mapping
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from vidground._core.spec_parser import parse_spec
from vidground.extractors.errors import describe_first_error
from vidground.pipeline.errors import InputError

ANY_GPU_DEVICES = ("auto", "cuda")  # the device names that do not select a specific GPU

ShellSafeString = Annotated[str, Field(pattern=r"^[\w.:,@+-]+$")]  # needs no quoting in a script


class ClusterSpec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def parse(cls, settings: Mapping[str, object]) -> Self:
        try:
            return cls.model_validate(settings)
        except ValidationError as error:
            setting, reason = describe_first_error(error)
            descriptions = (
                f"{name} ({field.description})" if field.description else name
                for name, field in cls.model_fields.items()
            )
            raise InputError(
                f"Cannot use {setting}: {reason}. Valid settings: {', '.join(descriptions)}."
            ) from error


class LocalClusterSpec(ClusterSpec):
    """Worker processes on this machine: by default, one for each GPU."""

    workers: Annotated[int, Field(ge=1, le=256)] | None = None


class SchedulerClusterSpec(ClusterSpec):
    """A Dask scheduler that is running already."""

    address: str


class SlurmClusterSpec(ClusterSpec):
    """One worker in each of `jobs` SLURM jobs. Unset fields come from Dask's jobqueue.yaml."""

    jobs: Annotated[int, Field(ge=1, le=1000)] = 1
    gpus: Annotated[int, Field(ge=0, le=1)] = 1
    cores: Annotated[int, Field(ge=1, le=256)] = 8
    memory: Annotated[str, Field(pattern=r"^[1-9]\d*[MGT]i?B?$", description="as in 32G")] = "32G"
    time: Annotated[str, Field(pattern=r"^[\d:-]+$", description="HH:MM:SS")] = "08:00:00"
    partition: ShellSafeString | None = None
    account: ShellSafeString | None = None
    interface: ShellSafeString | None = None


_SPEC_TYPES: dict[str, type[ClusterSpec]] = {"local": LocalClusterSpec, "slurm": SlurmClusterSpec}


def parse_cluster_spec(text: str, gpu_count: int) -> ClusterSpec | None:
    """None means the current process. `auto` means `local` if `gpu_count` is more than 1."""
    if re.fullmatch(r"((tcp|tls)://)?[^\s/=]+:\d{2,5}", text):
        return SchedulerClusterSpec(address=text)
    if text in ("auto", "none"):
        return LocalClusterSpec() if text == "auto" and gpu_count > 1 else None
    if not re.fullmatch(r"(local|slurm)(:.*=.*)?", text):
        raise InputError(
            f"Invalid cluster {text!r}. Expected auto, none, local, local:workers=N, a "
            "scheduler's tcp://HOST:PORT, or slurm:jobs=N,..."
        )
    name, settings = parse_spec(text, InputError)
    return _SPEC_TYPES[name].parse(settings)
