import gc
import logging
import sys

import pytest

from vidground.cli import main


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Runs the command line in this process, and returns its exit code, stdout and stderr."""
    # `main` configures the whole process, which must not affect other tests.
    logger = logging.getLogger("vidground")
    log_level, gc_threshold = logger.level, gc.get_threshold()
    monkeypatch.setattr(logger, "propagate", logger.propagate)

    def run(*arguments):
        monkeypatch.setattr(logger, "handlers", [])
        monkeypatch.setattr(sys, "argv", ["vidground", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    yield run
    logger.setLevel(log_level)
    gc.set_threshold(*gc_threshold)
