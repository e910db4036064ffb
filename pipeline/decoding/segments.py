"""Ranges of a video's frames that can be decoded independently, with identical pixels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, dropwhile, islice

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from vidground.pipeline.errors import VideoError

MIN_SEGMENT_FRAMES = 48  # amortizes the cost of opening a decoder


@dataclass(frozen=True)
class Segment:
    """Consecutive frames in display order, each stored as one packet, from an entry point on.

    `entry_points` are the indices above 0 at which it can be split. A frame `is_disposable` if
    no other frame references it.
    """

    timestamps: NDArray[np.int64]  # in the stream's time base
    edges_seconds: NDArray[np.float64]  # each frame's start, then the last one's end
    is_disposable: NDArray[np.bool_]
    entry_points: NDArray[np.int64]
    starts_video: bool = True
    ends_video: bool = True

    def __len__(self) -> int:
        return len(self.timestamps)

    def split(self, min_frames: int = MIN_SEGMENT_FRAMES) -> tuple["Segment", "Segment | None"]:
        """The shortest head with at least `min_frames` frames, and the remainder, if any."""
        position = int(self.entry_points.searchsorted(max(min_frames, MIN_SEGMENT_FRAMES)))
        if position == len(self.entry_points):
            return self, None
        index = int(self.entry_points[position])
        head = Segment(
            self.timestamps[:index],
            self.edges_seconds[: index + 1],
            self.is_disposable[:index],
            self.entry_points[:position],
            self.starts_video,
            ends_video=False,
        )
        remainder = Segment(
            self.timestamps[index:],
            self.edges_seconds[index:],
            self.is_disposable[index:],
            self.entry_points[position + 1 :] - index,
            starts_video=False,
            ends_video=self.ends_video,
        )
        return head, remainder

    def iter_shortest_segments(self) -> Iterator["Segment"]:
        remainder: Segment | None = self
        while remainder:
            head, remainder = remainder.split()
            yield head

    def iter_frame_times(self) -> Iterator[tuple[float, float, bool]]:
        """`start_seconds`, `end_seconds` and `is_last` of each frame, as in `DecodedFrame`."""
        edges = self.edges_seconds.tolist()
        if self.starts_video:
            edges[0] = -math.inf
        for count in range(1, len(edges)):
            yield edges[count - 1], edges[count], self.ends_video and count == len(self)

    def iter_packets(
        self, container: InputContainer, stream: av.VideoStream
    ) -> Iterator[av.Packet]:
        """Its packets in stored order, from a container that has just been opened."""
        first_timestamp = int(self.timestamps[0])
        if not self.starts_video:
            # Some demuxers seek by decoding time, and can land after a keyframe's display time.
            container.seek(first_timestamp - int(1 / (stream.time_base or 1)), stream=stream)
        packets = (packet for packet in container.demux(stream) if packet.size)
        remaining = dropwhile(lambda packet: packet.pts != first_timestamp, packets)
        if (first_packet := next(remaining, None)) is None:
            raise VideoError(f"the keyframe at {self.edges_seconds[0]:.2f} s cannot be reached")
        return islice(chain([first_packet], remaining), len(self))
