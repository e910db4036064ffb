"""Time `import`, `copy` and `forget` as whole commands, against the plain way to do each."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import VIDGROUND, time_process

ROW_COUNT, TOKEN_COUNT, WIDTH = 600, 12, 512
QUERIES_PER_VIDEO = 10

# Without vidground, a subset or a merge is written array by array.
ZARR_COPY = """
import sys, zarr
source, destination = zarr.open_group(sys.argv[1], mode="r"), zarr.open_group(sys.argv[2])
for path, node in source.members(max_depth=None):
    if isinstance(node, zarr.Array):
        zarr.from_array(destination.store, name=path, data=node)
    else:
        destination.require_group(path).update_attributes(dict(node.attrs))
"""


def write_lighthouse_files(directory: Path, video_count: int) -> None:
    generator, lines = np.random.default_rng(0), []
    for name in ("clip", "clip_text"):
        (directory / name).mkdir()
    for index in range(video_count):
        rows = generator.standard_normal((ROW_COUNT, WIDTH), np.float32)
        np.savez(directory / "clip" / f"v{index}.npz", features=rows)
    for qid in range(video_count * QUERIES_PER_VIDEO):
        tokens = generator.standard_normal((TOKEN_COUNT, WIDTH), np.float32)
        path = directory / "clip_text" / f"qid{qid}.npz"
        np.savez(path, last_hidden_state=tokens, pooler_output=tokens[0])
        record = {"qid": qid, "query": f"query {qid}", "vid": f"v{qid // QUERIES_PER_VIDEO}"}
        lines.append(json.dumps(record | {"duration": ROW_COUNT, "relevant_windows": [[0, 9]]}))
    (directory / "queries.jsonl").write_text("\n".join(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--videos", type=int, default=500)
    video_count = parser.parse_args().videos
    arguments_by_label = {
        "import videos": "import clip --store a --name clip --stride 1",
        "import text": "import clip_text --store a --name text --annotations queries.jsonl",
        "copy": "copy a --store b",
        "copy again": "copy a --store b",
        "copy one video": "copy a --store c --features clip --video v0",
        "forget a set": "forget --features clip --store b",
    }
    commands = {label: [*VIDGROUND, *text.split()] for label, text in arguments_by_label.items()}
    commands["copy with zarr"] = [sys.executable, "-c", ZARR_COPY, "a", "d"]
    commands["cp -r"] = ["cp", "-r", "a", "e"]
    print(f"{video_count} videos of {ROW_COUNT} rows, {video_count * QUERIES_PER_VIDEO} queries")
    with tempfile.TemporaryDirectory() as directory:
        write_lighthouse_files(Path(directory), video_count)
        for label, command in commands.items():
            times = time_process(command, Path(directory))
            print(f"{label:16}{times.wall_seconds:7.2f} s, {times.cpu_seconds:6.2f} s of CPU")


if __name__ == "__main__":
    main()
