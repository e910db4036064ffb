"""The base class of the errors that are reported to users without a traceback."""


class VidgroundError(Exception):
    """An input, a setting or the environment is unusable. The message gives the reason and fix."""
