"""Errors caused by a user's inputs."""

from vidground._core.errors import VidgroundError


class InputError(VidgroundError):
    """An input or a setting that cannot be used. The message says why and what to do."""


class VideoError(InputError):
    """A video that cannot be read correctly. In a run only that video fails."""


class NoVideoStreamError(VideoError):
    """A readable file that has only audio or cover art."""


class DecoderCrashError(VideoError):
    """A decoder process crashed or timed out."""


class ClusterError(InputError):
    """The cluster cannot run the work. This stops the run."""
