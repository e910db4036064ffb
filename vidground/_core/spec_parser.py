"""The `name:key=value,...` notation of encoders and feature set selectors."""

from vidground._core.errors import VidgroundError


def parse_spec(spec: str, error_type: type[VidgroundError]) -> tuple[str, dict[str, str]]:
    """`i3d:fps=32,stride=0.5` returns `("i3d", {"fps": "32", "stride": "0.5"})`."""
    name, _, settings_text = spec.partition(":")
    settings: dict[str, str] = {}
    for item in filter(str.strip, settings_text.split(",")):
        key, separator, value = (part.strip() for part in item.partition("="))
        if not separator or key in settings:
            raise error_type(
                f"Cannot parse {item!r} in {spec!r}. Write name:key=value,key=value with each key "
                "once and a point for decimals, as in i3d:fps=32,stride=0.5."
            )
        settings[key] = value
    return name.strip(), settings
