"""The runs and predictions to compare, and their grouping into named rows."""

import glob
import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vidground.grounding.evaluation.prediction_files import Prediction, load_predictions
from vidground.pipeline.errors import InputError

if TYPE_CHECKING:
    from vidground.grounding.comparison.runs import ComparedRun

log = logging.getLogger("vidground.comparison")


@dataclass(frozen=True)
class Source:
    """Either a run, or predictions with the `path` of their file, if any."""

    path: Path | None
    predictions: Sequence[Prediction] = ()
    run: "ComparedRun | None" = None


def group_sources(items: Any) -> dict[str, list[Source]]:
    """Return each row's sources by its name, in the order of `items`. See `compare`."""
    named_items: Iterable[tuple[str | None, Any]]
    if isinstance(items, Mapping):
        named_items = [(str(name), value) for name, value in items.items()]
    else:
        named_items = [(None, items)]
    groups: dict[tuple[str | None, object], list[Source]] = {}
    seen_paths: set[tuple[str | None, Path]] = set()
    seed_counts: Counter[tuple[str, int]] = Counter()
    for outer_name, value in named_items:
        for name, source in _iter_sources(outer_name, value):
            if source.path:
                if (name, source.path.resolve()) in seen_paths:
                    continue
                seen_paths.add((name, source.path.resolve()))
            group_key: object = None if name else len(groups)
            if source.run and not name:
                # A repeated seed gets another row, as it would understate the standard deviation.
                seed_key = source.run.experiment_key, source.run.seed
                seed_counts[seed_key] += 1
                group_key = source.run.experiment_key, seed_counts[seed_key]
            groups.setdefault((name, group_key), []).append(source)
    if not groups:
        raise InputError("There is nothing to compare. Pass runs or prediction files.")
    for (name, _), sources in groups.items():
        if len({source.run.experiment_key for source in sources if source.run}) > 1:
            log.warning("The runs named %r differ in more than their seed.", name)
    candidates = [
        list(map(_replace_unprintable, [name] if name else _list_names(sources)))
        for (name, _), sources in groups.items()
    ]
    return dict(zip(_select_unique_names(candidates), groups.values(), strict=True))


def _iter_sources(name: str | None, item: Any) -> Iterator[tuple[str | None, Source]]:
    """Yield each source in `item`, with `name` or the name that "NAME=PATH" gives it."""
    match item:
        case str() | os.PathLike():
            path_name, paths = _expand_argument(os.fspath(item))
            yield from ((name or path_name, s) for path in paths for s in _read_sources(path))
        case {"run": str(path), "settings": _}:  # a result of `sweep`
            yield from _iter_sources(name, path)
        case Mapping() | [Prediction() | {"qid": _}, *_]:
            yield name, Source(None, load_predictions(item))
        case Iterable():
            for element in item:
                yield from _iter_sources(name, element)
        case object(run=Path() as path):  # the result of `train`
            yield from _iter_sources(name, path)
        case _:
            # Importing torch takes seconds, and prediction files do not need it.
            from vidground.grounding.comparison.runs import ComparedRun

            run = ComparedRun.from_loaded_run(item)
            yield name, Source(run.path, run=run)


def _expand_argument(argument: str) -> tuple[str | None, list[Path]]:
    """Return the name and paths in PATH, PATTERN, NAME=PATH or NAME=PATTERN.

    An existing path takes precedence, because a sweep names its runs as in "seed=1".
    """
    name, _, named_pattern = argument.partition("=")
    for row_name, pattern in [(None, argument), (name.strip() or None, named_pattern)]:
        pattern = os.path.expanduser(pattern)  # noqa: PTH111
        matches = [pattern] if os.path.lexists(pattern) else sorted(glob.glob(pattern))  # noqa: PTH207
        if matches:
            return row_name, list(map(Path, matches))
    raise InputError(
        f"There is no run or prediction file at {argument!r:.300}. Pass PATH or NAME=PATH."
    )


def _read_sources(path: Path) -> list[Source]:
    if not path.is_dir():
        return [Source(path, load_predictions(path))]
    from vidground.grounding.comparison.runs import read_runs

    return [Source(run.path, run=run) for run in read_runs(path)]


def _list_names(sources: Sequence[Source]) -> list[str]:
    """Return names for the row of `sources`, from the shortest to the most specific."""
    if not (paths := [source.path for source in sources if source.path]):
        return ["predictions"]
    runs = [source.run for source in sources if source.run]
    if len(paths) == 1:
        return [paths[0].resolve().name if runs else paths[0].stem, str(paths[0])]
    stems = {_remove_seed(run.path.resolve().name, run.seed) for run in runs}
    short_name = (stems.pop() if len(stems) == 1 else "") or runs[0].model_name.rpartition(".")[2]
    parent_name = Path(os.path.commonpath([path.resolve() for path in paths])).name
    return [short_name, f"{parent_name}/{short_name}", ", ".join(map(str, paths))]


def _remove_seed(name: str, seed: int) -> str:
    """Remove the last mention of `seed`: "wide-1", "wide_s1" and "seed=1,wide" become "wide"."""
    pattern = rf"(?i)[-_, ]*((?<![a-z])s|seed)?[-_=]?(?<!\d)0*{seed}(?!\d)"
    if not (matches := list(re.finditer(pattern, name))):
        return name
    match = max(reversed(matches), key=lambda match: bool(match[1]))
    return (name[: match.start()] + name[match.end() :]).strip("-_,. ")


def _replace_unprintable(name: str) -> str:
    """A line break would end a table's row, and a surrogate cannot be encoded."""
    return "".join(character if character.isprintable() else " " for character in name)


def _select_unique_names(candidates: Sequence[Sequence[str]]) -> list[str]:
    """Return each row's first candidate that no other row has, or else its last, made unique."""
    counts = Counter(name for names in candidates for name in set(names))
    selected_names: list[str] = []
    for number, names in enumerate(candidates, 1):
        name = next((name for name in names if counts[name] == 1), names[-1])
        while name in selected_names:
            name = f"{name} ({number})"
        selected_names.append(name)
    return selected_names
