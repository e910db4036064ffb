"""An export's manifest, which records the times and origin that the export formats omit.

Each field's alias is its stored key. Unknown keys are ignored.
"""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from vidground.storage.errors import StoreError
from vidground.storage.exchange.array_files import translate_read_errors

FILE_NAME = "vidground.json"
HDF5_ATTRIBUTE = "vidground"
TEXT_DIRECTORY = "text"  # beside the manifest

_Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class ExportedVideo(BaseModel, validate_by_name=True):
    """`escaped_id` is the percent-encoded id, present only if the id is not a valid name."""

    row_count: Annotated[int, Field(alias="rows")]
    duration_seconds: Annotated[_Seconds, Field(alias="duration_seconds")]
    stride_seconds: Annotated[_Seconds, Field(alias="stride_seconds")]
    escaped_id: Annotated[str | None, Field(alias="escaped_id")] = None


class Manifest(BaseModel, validate_by_name=True):
    """The exported set, and its videos by their names in the export."""

    set_id: Annotated[str, Field(alias="set_id")]
    dtype: Annotated[Literal["float16", "float32"], Field(alias="dtype")]
    stride_seconds: Annotated[_Seconds | None, Field(alias="stride_seconds")] = None
    untrained: Annotated[bool, Field(alias="untrained")]
    set_attributes: Annotated[dict[str, Any], Field(alias="feature_set")]
    videos: Annotated[dict[str, ExportedVideo], Field(alias="videos")]
    text_set_attributes: Annotated[dict[str, Any] | None, Field(alias="text_set")] = None


def serialize_manifest(manifest: Manifest) -> str:
    return manifest.model_dump_json(by_alias=True, exclude_defaults=True)


def read_manifest(directory: Path) -> Manifest | None:
    file = directory / FILE_NAME
    with translate_read_errors(str(file)):
        return parse_manifest(file.read_bytes(), file) if file.exists() else None


def parse_manifest(text: str | bytes, location: object) -> Manifest:
    try:
        return Manifest.model_validate_json(text, by_alias=True, by_name=False)
    except ValidationError as error:
        raise StoreError(
            f"{location} is damaged: {error.errors()[0]['msg']}. Remove it and pass --stride."
        ) from None
