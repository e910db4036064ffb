"""The package's version."""

import tomllib
from importlib import metadata
from pathlib import Path


def get_version() -> str:
    """Return the installed version, or in a checkout that is not installed, `VERSION+source`."""
    try:
        return metadata.version("vidground")
    except metadata.PackageNotFoundError:
        project_file = Path(__file__).resolve().parents[2] / "pyproject.toml"
    try:
        project = tomllib.loads(project_file.read_text(encoding="utf-8"))["project"]
        return f"{project['version']}+source" if project["name"] == "vidground" else "unknown"
    except (OSError, KeyError, ValueError):
        return "unknown"
