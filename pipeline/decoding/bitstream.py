"""What the NAL unit headers of H.264 and HEVC packets say about decoding them separately."""

from dataclasses import dataclass

import av


@dataclass(frozen=True)
class _NalSyntax:
    type_shift: int
    type_mask: int
    length_size_offset: int  # of lengthSizeMinusOne in the avcC or hvcC record
    slice_types: range
    entry_types: range  # pictures that reset the decoder's references
    parameter_set_types: frozenset[int]


_SYNTAX_BY_CODEC = {
    "h264": _NalSyntax(0, 0x1F, 4, range(1, 6), range(5, 6), frozenset({7, 8})),
    "hevc": _NalSyntax(1, 0x3F, 21, range(32), range(16, 22), frozenset({33, 34})),
}
_H264_REFERENCE_BITS = 0x60  # nal_ref_idc


class BitstreamInspector:
    """Classifies one stream's packets, which must be passed in stored order.

    `is_well_formed` turns false at a packet that no encoder writes, such as one with a zeroed
    range. Packets of other codecs are classified by their keyframe flag alone.
    """

    def __init__(self, stream: av.VideoStream) -> None:
        self._codec = stream.codec_context.codec.canonical_name
        self._syntax = _SYNTAX_BY_CODEC.get(self._codec)
        self._has_inline_parameter_sets = False
        self.is_well_formed = True
        if self._syntax:
            record, offset = stream.codec_context.extradata or b"", self._syntax.length_size_offset
            self.is_well_formed = len(record) > offset and record[0] == 1  # otherwise Annex B
            self._length_size = (record[offset] & 3) + 1 if self.is_well_formed else 0

    def classify_packet(self, packet: av.Packet) -> tuple[bool, bool]:
        """Whether a new decoder can start at `packet`, and whether no frame references it."""
        syntax = self._syntax
        if not syntax or not self.is_well_formed:
            return packet.is_keyframe, False
        headers = self._read_nal_headers(bytes(packet))
        types = [header >> syntax.type_shift & syntax.type_mask for header in headers]
        slices = [h for h, type_ in zip(headers, types, strict=True) if type_ in syntax.slice_types]
        has_parameter_sets = not syntax.parameter_set_types.isdisjoint(types)
        if has_parameter_sets or (packet.is_keyframe and packet.has_sidedata("new_extradata")):
            self._has_inline_parameter_sets = True
        is_entry_point = (
            packet.is_keyframe
            and any(type_ in syntax.entry_types for type_ in types)
            # A new decoder knows only the header's parameter sets, and those of this packet.
            and (not self._has_inline_parameter_sets or syntax.parameter_set_types <= set(types))
        )
        # HEVC's non-reference pictures may be referenced from a higher temporal layer.
        is_disposable = (
            self._codec == "h264"
            and not has_parameter_sets
            and not any(header & _H264_REFERENCE_BITS for header in slices)
        )
        return is_entry_point, is_disposable

    def _read_nal_headers(self, data: bytes) -> list[int]:
        headers, position = [], 0
        while position < len(data):
            start = position + self._length_size
            position = start + int.from_bytes(data[position:start])
            # Emulation prevention keeps runs of three zero bytes out of every NAL unit.
            if not start < position <= len(data) or data.find(bytes(4), start, position) >= 0:
                self.is_well_formed = False
                break
            headers.append(data[start])
        return headers
