import re
import subprocess
import sys
from pathlib import Path

import vidground

ROOT = Path(__file__).parents[2]


def test_every_export_loads_and_errors_share_a_base_class():
    exports = {name: getattr(vidground, name) for name in vidground.__all__}
    assert sorted(exports) == sorted(
        name for names in vidground._EXPORT_MODULES.values() for name in names
    )
    errors = [value for name, value in exports.items() if name.endswith("Error")]
    assert len(errors) == 7
    assert all(issubclass(error, vidground.VidgroundError) for error in errors)
    assert re.match(r"\d+\.\d+", vidground.__version__)


def test_status_and_verify_accept_a_path_or_a_store(tmp_path):
    store = vidground.open_store(tmp_path, create=True)
    assert vidground.status(store) == vidground.status(tmp_path)
    assert (
        vidground.verify(store).checked_count == vidground.verify(str(tmp_path)).checked_count == 0
    )


def test_mypy_sees_every_export_and_reports_wrong_keywords(tmp_path):
    lines = ["import vidground", "vidground.extract('a', store='b', worker=2)", "vidground.extrct"]
    lines.append("reveal_type(vidground.extract('a', store='b', dry_run=True))")
    lines += [f"reveal_type(vidground.{name})" for name in vidground.__all__]
    (tmp_path / "program.py").write_text("\n".join(lines))
    # Libraries are not followed, which keeps this quick without a cache.
    config = "[mypy]\nfollow_imports = skip\n[mypy-vidground.*]\nfollow_imports = silent\n"
    (tmp_path / "mypy.ini").write_text(config)
    command = [sys.executable, "-m", "mypy", "--config-file", tmp_path / "mypy.ini"]
    command += ["--cache-dir", tmp_path / "cache", tmp_path / "program.py"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert set(re.findall(r"program\.py:(\d+): error", output)) == {"2", "3"}
    revealed = re.findall(r'Revealed type is "(.*)"', output)
    assert revealed[0].endswith("ExtractionEstimate")
    assert len(revealed) == 1 + len(vidground.__all__)
    assert "Any" not in revealed
