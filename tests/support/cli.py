"""The command line with the fake encoders, which Dask workers can import from here too.

With WRITE_DELAY_SECONDS set, each write to the store touches the file WRITE_MARKER_PATH and then
sleeps that long, so that a test can kill the process in the middle of a commit.
"""

import os
import time
from pathlib import Path

from tests.support.fake_encoders import FAKE_ENCODERS
from vidground.extractors.registry import get_encoder_types
from vidground.storage.backends.local import LocalBackend
from vidground.storage.backends.s3 import S3Backend


def add_write_delay(put):
    def put_with_delay(*arguments):
        put(*arguments)
        Path(os.environ["WRITE_MARKER_PATH"]).touch()
        time.sleep(float(os.environ["WRITE_DELAY_SECONDS"]))

    return put_with_delay


get_encoder_types().update(FAKE_ENCODERS)
if "WRITE_DELAY_SECONDS" in os.environ:
    LocalBackend.put, S3Backend.put = (
        add_write_delay(LocalBackend.put),
        add_write_delay(S3Backend.put),
    )

if __name__ == "__main__":
    from vidground.cli import main

    main()
