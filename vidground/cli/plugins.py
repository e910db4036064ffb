"""The options that name a user's classes for an existing run or store, which never imports them."""

from typing import TYPE_CHECKING, Annotated

from vidground.cli.options import create_option
from vidground.pipeline.errors import InputError

if TYPE_CHECKING:
    from vidground.grounding.inference.grounder import Run

RunModelOption = Annotated[
    str | None,
    create_option("--model", "CLASS", "The run's model if it is your own: my_module.MyModel."),
]
EncoderClassesOption = Annotated[
    list[str] | None,
    create_option("--encoder", "CLASS", "An encoder of your own, for new sentences or videos."),
]


def register_encoders(specs: list[str] | None) -> None:
    for spec in specs or []:
        from vidground.extractors.registry import get_encoder_type, split_spec

        get_encoder_type(split_spec(spec)[0])


def load_plugins(
    run: str | None, model: str | None, encoders: list[str] | None, device: str
) -> "Run | str | None":
    """Register `encoders`. Return `run`, loaded if it needs the class `model`."""
    register_encoders(encoders)
    if model is None:
        return run
    if run is None:
        raise InputError("--model names the class of a run, so it needs --run.")
    from vidground.grounding.inference.grounder import load_run

    return load_run(run, device, model=model)
