"""A directory of users' classes, for the fixture `project`."""

import shutil
import sys
from pathlib import Path

from vidground.extractors import registry as encoder_registry
from vidground.grounding.models import registry as model_registry

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


class UserProject:
    """The current directory, which has the modules of examples/ and is not on `sys.path`."""

    def __init__(self, directory, monkeypatch):
        self.directory, self._monkeypatch = directory, monkeypatch
        self._encoder_types = {
            name: cls
            for name, cls in encoder_registry.get_encoder_types().items()
            if cls.__module__.startswith("vidground.")
        }
        self._import_path = [entry for entry in sys.path if entry]
        shutil.copytree(EXAMPLES, directory, ignore=shutil.ignore_patterns("__pycache__"))
        monkeypatch.chdir(directory)
        monkeypatch.setattr(
            sys, "dont_write_bytecode", True
        )  # a test edits a module twice a second
        self.reset_imports()

    def reset_imports(self):
        """Restore the state of a new process."""
        for path in self.directory.glob("*.py"):
            sys.modules.pop(path.stem, None)
        self._monkeypatch.setattr(sys, "path", list(self._import_path))
        encoder_registry.get_encoder_types().clear()
        encoder_registry.get_encoder_types().update(self._encoder_types)
        encoder_registry._names_by_entry_point.clear()
        model_registry._custom_models.clear()
        model_registry._register_entry_points.cache_clear()

    def replace_source(self, filename, old, new):
        source = (self.directory / filename).read_text()
        assert old in source
        (self.directory / filename).write_text(source.replace(old, new))
        self.reset_imports()

    def install(self, entry_points):
        """Make the directory an installed distribution with this entry_points.txt."""
        metadata_directory = self.directory / "mine-1.dist-info"
        metadata_directory.mkdir()
        (metadata_directory / "METADATA").write_text("Name: mine\nVersion: 1\n")
        (metadata_directory / "entry_points.txt").write_text(entry_points)
        self.reset_imports()
        sys.path.append(str(self.directory))
        encoder_registry.get_encoder_types().update(
            encoder_registry.get_encoder_types.__wrapped__()
        )
