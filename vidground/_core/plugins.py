"""Loading of users' classes, by a dotted path that the caller passed or by an entry point.

A name that was read from a store or a run must never reach `import_class`.
"""

import logging
import re
import sys
import traceback
from collections.abc import Iterable
from importlib import import_module, invalidate_caches, metadata
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from vidground._core.errors import VidgroundError

log = logging.getLogger("vidground.plugins")


def is_dotted_path(text: str) -> bool:
    return "." in text and all(part.isidentifier() for part in text.split("."))


def get_class_path(cls: type) -> str:
    """`my_module.MyModel`. A class in a script has the path under which it can be imported."""
    module_name = cls.__module__
    if module_name in ("__main__", "__mp_main__"):
        module = sys.modules[module_name]
        script_path = Path(getattr(module, "__file__", None) or module_name)
        module_name = module.__spec__.name if module.__spec__ else script_path.stem
    return f"{module_name}.{cls.__name__}"


def import_class(path: str, error_type: type[VidgroundError]) -> object:
    """Import `package.module.Class` from `sys.path` or else from the current directory."""
    module_name, _, class_name = path.rpartition(".")
    if class_name == "py":
        raise error_type(f"{path} is a file. Name a class in it, as in {module_name}.MyClass.")
    package_name, directory = module_name.partition(".")[0], str(Path.cwd())
    invalidate_caches()
    if package_name not in sys.modules and not find_spec(package_name):
        if not PathFinder.find_spec(package_name, [directory]):
            raise error_type(
                f"Cannot import {path}: the module {package_name!r} is neither installed nor in "
                f"the current directory, {directory}."
            )
        add_import_directories([directory])
    try:
        module = import_module(module_name)
    except Exception as error:
        raise error_type(f"Cannot import {path}: {describe_exception(error)}") from error
    if not hasattr(module, class_name):
        location = getattr(module, "__file__", None) or "a package"
        raise error_type(f"The module {module_name} ({location}) has no class {class_name!r}.")
    return getattr(module, class_name)


def add_import_directories(directories: Iterable[str]) -> None:
    """Append to `sys.path`, so that no file in `directories` shadows an installed module."""
    sys.path += [directory for directory in directories if directory not in sys.path]


def get_import_directory(cls: type) -> str | None:
    """The entry of `sys.path` from which the package of `cls` was imported."""
    path = getattr(sys.modules.get(cls.__module__), "__file__", None)
    if not path:
        return None
    depth = cls.__module__.count(".") + (Path(path).stem == "__init__")
    return str(Path(path).absolute().parents[depth])


def load_entry_points(group: str) -> dict[str, object]:
    """Return the objects of `group` by name. One that fails to load is reported and skipped."""
    objects = {}
    for entry_point in metadata.entry_points(group=group):
        try:
            objects[entry_point.name] = entry_point.load()
        except Exception as error:  # noqa: BLE001 (a plugin must not disable the built-in classes)
            log.warning("Ignoring the plugin %s: %s", entry_point.value, describe_exception(error))
    return objects


def describe_exception(error: Exception) -> str:
    """The type and message of `error`, and the innermost line outside of installed libraries."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not re.search(r"^<|[/\\](site-packages|importlib|vidground[/\\]_core)\b", frame.filename)
    ]
    location = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{location}"
