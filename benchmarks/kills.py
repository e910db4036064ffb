"""Four writers populate one store while drivers, Dask workers and decoders get `kill -9` at random.

It fails unless the store ends equal to an uninterrupted run's and every read entry was complete.
"""

import argparse
import os
import shutil
import sys
from collections import Counter
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import vidground
from tests.support import s3_server
from tests.support.crash_test import ENCODER, run_trial, write_videos
from tests.support.fake_encoders import FAKE_ENCODERS
from vidground.extractors.registry import get_encoder_types

WRITER_COUNT = 4
VIDEOS_PER_KILL = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--s3", action="store_true", help="on SeaweedFS, not on disk")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.s3 and not shutil.which("weed"):
        sys.exit(s3_server.SKIP_REASON)
    get_encoder_types().update(FAKE_ENCODERS)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory()))
        videos, root = directory / "videos", str(directory)
        write_videos(videos, VIDEOS_PER_KILL * args.kills)
        vidground.extract(videos, store=directory / "reference", encoders=ENCODER, progress=False)
        reference_store = vidground.open_store(directory / "reference")
        if args.s3:
            os.environ.update(stack.enter_context(s3_server.run_s3_server(directory / "s3")))
            root = f"s3://{s3_server.BUCKET}"
        kill_counts, read_count = Counter[str](), 0
        for trial_index in count():  # a trial may finish before all kills are sent
            if not (remaining_kills := args.kills - kill_counts.total()):
                break
            store, work_directory = (
                f"{root}/store-{trial_index}",
                directory / f"writers-{trial_index}",
            )
            result = run_trial(
                videos,
                reference_store,
                store,
                work_directory,
                remaining_kills,
                WRITER_COUNT,
                True,
                args.seed + trial_index,
            )
            kill_counts, read_count = (
                kill_counts + result.kill_counts,
                read_count + result.read_count,
            )
    print(
        f"{kill_counts.total()} kills {dict(kill_counts)} over {trial_index} store(s) of "
        f"{VIDEOS_PER_KILL * args.kills} videos: each ended equal to the reference store, and "
        f"all {read_count} concurrent reads were correct."
    )


if __name__ == "__main__":
    main()
