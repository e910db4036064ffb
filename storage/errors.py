"""Errors of the store."""

from vidground._core.errors import VidgroundError


class StoreError(VidgroundError):
    """A store operation failed. The message gives the reason and the remedy."""


class NotStoredError(StoreError):
    """The store has no such feature set, video or sentence."""


class DamagedEntryError(StoreError):
    """A committed entry cannot be read back as it was written.

    `reason` describes the damage, and `hint` how to repair it. The message contains both.
    """

    def __init__(self, reason: str, hint: str = "") -> None:
        super().__init__(reason, hint)  # unpickling calls the constructor with `args`
        self.reason, self.hint = reason, hint

    def __str__(self) -> str:
        return f"{self.reason} {self.hint}".rstrip()


class InvalidFeaturesError(StoreError):
    """The features are invalid for the store, for example because they are not finite."""
