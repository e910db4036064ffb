"""Binds a child process's lifetime to its parent's, so that even SIGKILL leaves no orphan."""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def die_with_parent(parent_pid: int) -> None:
    """Call this in the child. Linux then sends it SIGKILL when the parent *thread* that started
    it exits."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:  # the parent exited before the prctl call
        os._exit(1)
