"""The client of a decoder process, which turns its crashes and hangs into VideoErrors."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from vidground.pipeline.decoding.audio import AudioRequest, Samples
from vidground.pipeline.decoding.backends.base import DecodeRequest
from vidground.pipeline.decoding.probe import Probe
from vidground.pipeline.decoding.subtitles import SubtitleRequest
from vidground.pipeline.decoding.worker.messages import (
    DecodeProgress,
    FrameBatch,
    ProbeRequest,
    Request,
    Result,
)
from vidground.pipeline.decoding.worker.shared_memory import create_slot_file, map_slots
from vidground.pipeline.errors import DecoderCrashError, VideoError
from vidground.storage.transcripts import Cue

_TICKS_PER_TIMEOUT = 20
_IMPORT_ROOT = Path(__file__).parents[4]  # the directory that contains the vidground package
_PROGRAM = """
import gc, sys
sys.path.append(sys.argv[1])
from vidground.pipeline.process_lifetime import die_with_parent
die_with_parent(int(sys.argv[2]))
gc.disable()  # the imports create many long-lived objects and no garbage
from vidground.pipeline.decoding.worker.main import serve_requests
gc.freeze()
gc.enable()
serve_requests(int(sys.argv[3]) if sys.argv[3:] else None)
"""


class DecoderProcess:
    """Starts on first use, and again after a crash. One thread uses it at a time."""

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._slot_descriptor = create_slot_file()
        self._slots = map_slots(self._slot_descriptor)
        self._process: subprocess.Popen[bytes] | None = None
        self._idle_ticks: int | None = None  # counts only while waiting for an event
        self._closed = threading.Event()
        # The child is killed when the thread that started it exits, so that thread must persist.
        self._starter = ThreadPoolExecutor(1, "decoder-starter")
        threading.Thread(target=self._enforce_timeout, name="decoder-watchdog", daemon=True).start()

    def start(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self._kill_process()
            self._process = self._starter.submit(self._spawn_process).result()
        return self._process

    def probe_video(self, path: Path, frame_rate: float | None) -> Probe:
        (result,) = self._send_request(ProbeRequest(path, frame_rate))
        return result.value

    def read_header_seconds(self, path: Path, frame_rate: float | None) -> float:
        (result,) = self._send_request(ProbeRequest(path, frame_rate, header_only=True))
        return result.value

    def decode(self, request: DecodeRequest) -> Generator[FrameBatch | DecodeProgress | Result]:
        """A batch's `pixels` are valid only until the next event is requested."""
        return self._send_request(request)

    def decode_audio(self, request: AudioRequest) -> Generator[Samples]:
        with closing(self._send_request(request)) as events:
            yield from (event for event in events if not isinstance(event, Result))

    def read_subtitle_track(self, request: SubtitleRequest) -> list[Cue]:
        (result,) = self._send_request(request)
        return result.value

    def interrupt(self) -> None:
        """Any thread may call this. A request in progress then raises."""
        if process := self._process:
            process.kill()

    def close(self) -> None:
        self._closed.set()
        self._kill_process()
        self._starter.shutdown()
        if self._slot_descriptor is not None:
            os.close(self._slot_descriptor)
            self._slot_descriptor = None

    def _send_request(self, request: Request) -> Generator[Any]:
        process, event = self.start(), None
        assert process.stdin and process.stdout
        try:
            _write_message(process, request)
            while not isinstance(event, Result):
                self._idle_ticks = 0
                event = pickle.load(process.stdout)
                self._idle_ticks = None
                if isinstance(event, VideoError):
                    raise event
                if isinstance(event, FrameBatch) and event.slot_index is not None:
                    shape = len(event.times.ends_seconds), event.layout.size_bytes
                    pixels = self._slots[event.slot_index, : shape[0] * shape[1]].reshape(shape)
                    yield replace(event, pixels=pixels)
                    _write_message(process, None)
                else:
                    yield event
        except (EOFError, pickle.UnpicklingError, BrokenPipeError) as error:
            raise DecoderCrashError(self._describe_exit(process)) from error
        finally:
            self._idle_ticks = None
            if not isinstance(event, Result | VideoError):
                self._kill_process()

    def _describe_exit(self, process: subprocess.Popen[bytes]) -> str:
        if (self._idle_ticks or 0) > _TICKS_PER_TIMEOUT:
            return f"the decoder hung: it produced no frame for {self._timeout_seconds:g} s"
        with suppress(subprocess.TimeoutExpired):
            process.wait(timeout=5)
        code = process.returncode or 0
        return f"the decoder crashed ({signal.strsignal(-code) if code < 0 else f'exit {code}'})"

    def _enforce_timeout(self) -> None:
        # It counts ticks instead of elapsed time, since a job that was suspended has not hung.
        # Nor has a process that is still reading, such as a long file or libraries on NFS.
        previous_bytes_read = 0
        while not self._closed.wait(self._timeout_seconds / _TICKS_PER_TIMEOUT):
            if (ticks := self._idle_ticks) is not None:
                bytes_read = self._get_bytes_read()
                self._idle_ticks = ticks = ticks + 1 if bytes_read == previous_bytes_read else 0
                previous_bytes_read = bytes_read
                if ticks > _TICKS_PER_TIMEOUT:
                    self.interrupt()

    def _get_bytes_read(self) -> int:
        with suppress(psutil.Error, AttributeError):  # only Linux counts them
            if process := self._process:
                return psutil.Process(process.pid).io_counters().read_chars
        return 0

    def _kill_process(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            with suppress(BrokenPipeError), process:  # closes the pipes and reaps it
                pass

    def _spawn_process(self) -> subprocess.Popen[bytes]:
        descriptors = [] if self._slot_descriptor is None else [self._slot_descriptor]
        arguments = map(str, [_IMPORT_ROOT, os.getpid(), *descriptors])
        return subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=descriptors,
            env={**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C goes to the parent, which then kills its children
        )


def _write_message(process: subprocess.Popen[bytes], message: object) -> None:
    assert process.stdin
    process.stdin.write(pickle.dumps(message))
    process.stdin.flush()
