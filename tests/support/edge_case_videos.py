"""Tiny videos that cover real-world edge cases. Displayed upright, each frame is:

    top quarter      16 cells, white = 1: the frame's index, most significant bit first
    second quarter   the same cells inverted, so a damaged or rotated frame is unreadable
    bottom half      8 flat patches, the colors in PATCH_COLORS

The expected values come from each file's encoding parameters, not from decoding it.
"""

import re
import struct
import subprocess
from fractions import Fraction

import av
import imageio_ffmpeg
import numpy as np

WIDTH, HEIGHT, INDEX_BIT_COUNT, FRAME_COUNT = 256, 144, 16, 100
PATCH_COLORS = [
    (200, 30, 30),
    (30, 200, 30),
    (30, 30, 200),
    (224, 172, 140),
    (200, 30, 200),
    (24, 24, 24),
    (128, 128, 128),
    (232, 232, 232),
]

X264 = "-c:v libx264 -crf 16 -bf 3 -g 25 -sc_threshold 0 -x264-params b-adapt=0"
X264_LONG_GOP = "-c:v libx264 -crf 16 -bf 3 -g 600 -sc_threshold 0 -x264-params b-adapt=0"
X264_OPEN_GOP = X264.replace("-g 25", "-g 24") + ":open-gop=1"
X265 = (
    "-c:v libx265 -crf 16 -tag:v hvc1 -x265-params "
    "keyint=24:scenecut=0:b-adapt=0:bframes=4:pools=none:frame-threads=1:log-level=error"
)
VP9 = "-c:v libvpx-vp9 -crf 20 -b:v 0 -g 25 -cpu-used 5"
AV1 = "-c:v libaom-av1 -crf 20 -b:v 0 -g 25 -cpu-used 8"
MPEG4 = "-c:v mpeg4 -q:v 2 -g 25"
TAG_601 = "-colorspace smpte170m -color_primaries smpte170m -color_trc smpte170m"
TAG_709 = "-colorspace bt709 -color_primaries bt709 -color_trc bt709"
SILENCE = ["-f", "lavfi", "-i", "anullsrc=r=48000:cl=mono"]


def render_frame(index):
    """One frame as packed RGB bytes."""
    white, black = (
        b"\xff" * 3 * (WIDTH // INDEX_BIT_COUNT),
        b"\x00" * 3 * (WIDTH // INDEX_BIT_COUNT),
    )
    bits = [index >> shift & 1 for shift in reversed(range(INDEX_BIT_COUNT))]
    code = b"".join(white if bit else black for bit in bits)
    inverse = b"".join(black if bit else white for bit in bits)
    patches = b"".join(bytes(rgb) * (WIDTH // len(PATCH_COLORS)) for rgb in PATCH_COLORS)
    return code * (HEIGHT // 4) + inverse * (HEIGHT // 4) + patches * (HEIGHT // 2)


def _sample_cell_centers(frame, height_fraction, count):
    row = frame[int(len(frame) * height_fraction)]
    return [[int(v) for v in row[int(len(row) * (i + 0.5) / count)]] for i in range(count)]


def read_frame_index(frame):
    """The index encoded in an upright RGB frame, or None if it cannot be read."""
    index = 0
    for code, inverse in zip(
        _sample_cell_centers(frame, 1 / 8, INDEX_BIT_COUNT),
        _sample_cell_centers(frame, 3 / 8, INDEX_BIT_COUNT),
        strict=True,
    ):
        contrast = (sum(code) - sum(inverse)) / 3
        if abs(contrast) < 150:
            return None
        index = index * 2 + (contrast > 0)
    return index


def measure_color_error(frame):
    """Largest error on the patches: up to 5 is correct, over 10 means a wrong matrix or range."""
    actual = _sample_cell_centers(frame, 3 / 4, len(PATCH_COLORS))
    return np.abs(np.subtract(actual, PATCH_COLORS)).max()


def iter_mp4_boxes(data):
    """Split bytes into their consecutive MP4 boxes."""
    while data:
        size = int.from_bytes(data[:4], "big")
        yield data[:size]
        data = data[size:]


class VideoGenerator:
    def __init__(self, directory):
        self.directory, self.ffmpeg, self.expectations = (
            directory,
            imageio_ffmpeg.get_ffmpeg_exe(),
            {},
        )

    def run_ffmpeg(self, *args, stdin=b""):
        command = [self.ffmpeg, "-y", "-v", "error", "-filter_threads", "1", *map(str, args)]
        subprocess.run(command, input=stdin, check=True, timeout=600)

    def encode_video(
        self,
        path,
        options=X264,
        indices=range(FRAME_COUNT),
        fps="25",
        input_filter="null",
        color_options="out_color_matrix=bt601",
        pix_fmt="yuv420p",
    ):
        self.run_ffmpeg(
            "-f",
            "rawvideo",
            "-pix_fmt",
            "rgb24",
            "-s",
            f"{WIDTH}x{HEIGHT}",
            "-r",
            fps,
            "-i",
            "-",
            "-vf",
            f"{input_filter},scale={color_options}:flags=accurate_rnd,format={pix_fmt}",
            "-threads",
            "1",
            *options.split(),
            path,
            stdin=b"".join(map(render_frame, indices)),
        )

    def register_valid(
        self, name, description, indices=range(FRAME_COUNT), fps="25", size=(WIDTH, HEIGHT), **extra
    ):
        """Record a decodable file. Frame i of the source starts at i / fps seconds."""
        times = [round(float((i - indices[0]) / Fraction(fps)), 6) for i in indices]
        self.expectations[name] = {
            "is_invalid": False,
            "description": description,
            "frame_count": len(indices),
            "display_size": size,
            "stored_size": size,
            **extra,
            "indices": list(indices),
            "timestamps": times,
        }
        return self.directory / name

    def register_invalid(self, name, description):
        self.expectations[name] = {"is_invalid": True, "description": description}
        return self.directory / name


def generate_codec_cases(generator):
    for name, options, description in [
        ("h264_bframes.mp4", X264, "H.264 with B-frames and a keyframe every second"),
        ("h264_long_gop.mp4", X264_LONG_GOP, "one keyframe only"),
        ("h264_open_gop.mp4", X264_OPEN_GOP, "open GOP"),
        ("h264.mkv", X264, "no frame count in the header"),
        ("h264.ts", X264, "MPEG-TS: no index, and the first timestamp is above zero"),
        ("h264_fragmented.mp4", X264 + " -movflags frag_keyframe+empty_moov", "DASH-style mp4"),
        ("hevc_8bit.mp4", X265, "HEVC, open GOP"),
        ("vp9.webm", VP9, "VP9"),
        ("av1.mp4", AV1, "AV1 in mp4"),
        ("av1.webm", AV1, "AV1 in webm"),
        ("mpeg4.avi", MPEG4, "MPEG-4 part 2"),
        ("mpeg4_bframes.avi", MPEG4 + " -bf 2", "B-frames in a container with no display times"),
        ("化妆 tutorial é [x] 100%.mp4", X264, "unicode, spaces, brackets and a percent sign"),
        ("-dashFirst.mp4", X264, "YouTube ids can start with a dash"),
    ]:
        generator.encode_video(generator.register_valid(name, description), options)
    generator.encode_video(
        generator.register_valid("hevc_10bit.mp4", "HEVC Main 10"), X265, pix_fmt="yuv420p10le"
    )
    generator.encode_video(
        generator.register_valid("one_frame.mp4", "a single frame", [0]), indices=[0]
    )


def generate_timing_cases(generator, temporary_directory):
    baseline_path = generator.directory / "h264_bframes.mp4"
    for name, fps in [("fps_29_97.mp4", "30000/1001"), ("fps_59_94.mp4", "60000/1001")]:
        generator.encode_video(
            generator.register_valid(name, f"{fps} frames per second", fps=fps), fps=fps
        )

    kept_indices = [i for i in range(150) if i < 50 or i >= 125 or i % 5 == 0]
    for name in ["vfr.mp4", "vfr.mkv"]:
        generator.encode_video(
            generator.register_valid(name, "25 fps, then 5 fps, then 25 fps", kept_indices),
            X264 + " -fps_mode vfr",
            range(150),
            input_filter="select='lt(n,50)+gte(n,125)+not(mod(n,5))'",
        )

    for name in ["start_at_5s.mp4", "start_at_5s.mkv"]:
        generator.run_ffmpeg(
            "-i",
            baseline_path,
            "-c",
            "copy",
            "-output_ts_offset",
            5,
            generator.register_valid(name, "the first frame is at 5 s", start_time=5.0),
        )

    generator.run_ffmpeg(
        "-ss",
        1.4,
        "-i",
        baseline_path,
        "-c",
        "copy",
        generator.register_valid(
            "cut_edit_list.mp4",
            "stream-copy cut: an edit list hides frames 25-34",
            range(35, FRAME_COUNT),
        ),
    )

    generator.run_ffmpeg("-t", 6, *SILENCE, "-c:a", "aac", temporary_directory / "audio.m4a")
    generator.run_ffmpeg(
        "-i",
        temporary_directory / "audio.m4a",
        "-i",
        baseline_path,
        "-map",
        "0:a",
        "-map",
        "1:v",
        "-c",
        "copy",
        generator.register_valid(
            "audio_first_and_longer.mp4",
            "stream 0 is 6 s of audio; the video lasts 4 s",
            duration_seconds=6,
        ),
    )


def generate_geometry_cases(generator, temporary_directory):
    # The display matrix is patched in directly: ffmpeg's option for it differs between versions.
    fixed_point_one = 1 << 16
    for name, rotation_filter, stored_size, (a, b, c, d) in [
        (
            "rotated_90.mov",
            "transpose=cclock",
            (HEIGHT, WIDTH),
            (0, fixed_point_one, -fixed_point_one, 0),
        ),
        (
            "rotated_270.mov",
            "transpose=clock",
            (HEIGHT, WIDTH),
            (0, -fixed_point_one, fixed_point_one, 0),
        ),
        ("mirrored.mov", "hflip", (WIDTH, HEIGHT), (-fixed_point_one, 0, 0, fixed_point_one)),
        (
            "transposed.mov",
            "transpose=cclock_flip",
            (HEIGHT, WIDTH),
            (0, fixed_point_one, fixed_point_one, 0),
        ),
        (
            "rotated_180.mov",
            "hflip,vflip",
            (WIDTH, HEIGHT),
            (-fixed_point_one, 0, 0, -fixed_point_one),
        ),
    ]:
        path = generator.register_valid(
            name, "upright only if the display matrix is applied", stored_size=stored_size
        )
        generator.encode_video(path, input_filter=rotation_filter)
        data = bytearray(path.read_bytes())
        struct.pack_into(">9i", data, data.rindex(b"tkhd") + 44, a, b, 0, c, d, 0, 0, 0, 1 << 30)
        path.write_bytes(data)

    generator.encode_video(
        generator.register_valid("odd_size.webm", "odd width and height", size=(251, 141)),
        VP9,
        input_filter="scale=251:141,setsar=1",
    )
    generator.encode_video(
        generator.register_valid(
            "width_214.mp4", "width not a multiple of 4, like 854x480", size=(214, 120)
        ),
        input_filter="scale=214:120,setsar=1",
    )
    generator.encode_video(
        generator.register_valid("anamorphic.mp4", "pixels are 4:3", stored_size=(192, HEIGHT)),
        input_filter="scale=192:144,setsar=4/3",
    )

    generator.encode_video(temporary_directory / "a.ts", indices=range(50))
    generator.encode_video(
        temporary_directory / "b.ts", indices=range(50, FRAME_COUNT), input_filter="scale=320:180"
    )
    (temporary_directory / "parts.txt").write_text("file a.ts\nduration 2\nfile b.ts\nduration 2\n")
    generator.run_ffmpeg(
        "-f",
        "concat",
        "-i",
        temporary_directory / "parts.txt",
        "-c",
        "copy",
        generator.register_valid("resolution_change.mkv", "becomes 320x180 at frame 50"),
    )


def generate_color_cases(generator):
    generator.encode_video(
        generator.register_valid("bt601.mp4", "tagged BT.601"), f"{X264} {TAG_601}"
    )
    generator.encode_video(
        generator.register_valid("bt709.mp4", "tagged BT.709, like nearly all HD video"),
        f"{X264} {TAG_709}",
        color_options="out_color_matrix=bt709",
    )
    for name, options in [("full_range.mp4", X264), ("full_range.webm", VP9)]:
        generator.encode_video(
            generator.register_valid(name, "full-range BT.601"),
            f"{options} {TAG_601} -color_range pc",
            color_options="out_color_matrix=bt601:out_range=pc",
        )


def generate_cover_art_cases(generator, temporary_directory):
    baseline_path, cover = (
        generator.directory / "h264_bframes.mp4",
        temporary_directory / "cover.jpg",
    )
    generator.encode_video(
        cover, "-q:v 2 -update 1", [9999], input_filter="scale=320:240", pix_fmt="yuvj420p"
    )

    cover_last_path = generator.register_valid(
        "cover_art_last.mp4", "embedded thumbnail (index 9999) after the video"
    )
    generator.run_ffmpeg(
        "-i",
        baseline_path,
        "-i",
        cover,
        "-map",
        0,
        "-map",
        1,
        "-c",
        "copy",
        "-disposition:v:1",
        "attached_pic",
        cover_last_path,
    )

    # Moving the udta box ahead of the track makes the thumbnail stream 0.
    *start, moov = iter_mp4_boxes(cover_last_path.read_bytes())
    child_boxes = sorted(iter_mp4_boxes(moov[8:]), key=lambda box: box[4:8] == b"trak")
    generator.register_valid(
        "cover_art_first.mp4", "embedded thumbnail (index 9999) is stream 0"
    ).write_bytes(b"".join([*start, moov[:8], *child_boxes]))

    generator.run_ffmpeg(
        "-i",
        temporary_directory / "audio.m4a",
        "-i",
        cover,
        "-map",
        0,
        "-map",
        1,
        "-c",
        "copy",
        "-disposition:v:0",
        "attached_pic",
        generator.register_invalid("audio_with_cover.mp4", "the only video stream is a thumbnail"),
    )


def generate_invalid_cases(generator, temporary_directory):
    baseline_path = generator.directory / "h264_bframes.mp4"
    generator.run_ffmpeg(
        "-i",
        temporary_directory / "audio.m4a",
        "-c",
        "copy",
        generator.register_invalid("audio_only.mp4", "no video stream"),
    )
    generator.register_invalid("zero_bytes.mp4", "empty file").write_bytes(b"")
    generator.register_invalid(
        "html_error.mp4", "an error page saved under the video's name"
    ).write_text("<!DOCTYPE html><html><title>403 Forbidden</title><body>Forbidden</body></html>\n")

    generator.run_ffmpeg(
        "-i",
        baseline_path,
        "-c",
        "copy",
        "-movflags",
        "+faststart",
        temporary_directory / "faststart.mp4",
    )
    for name, source, description in [
        (
            "half_faststart.mp4",
            temporary_directory / "faststart.mp4",
            "the header still declares 100 frames",
        ),
        ("half_no_moov.mp4", baseline_path, "the moov box is missing"),
        ("half.webm", generator.directory / "vp9.webm", "the header still declares 4 s"),
    ]:
        data = source.read_bytes()
        generator.register_invalid(name, "partial download: " + description).write_bytes(
            data[: len(data) * 6 // 10]
        )

    data = bytearray(baseline_path.read_bytes())
    middle = (data.index(b"mdat") + data.rindex(b"moov")) // 2
    data[middle : middle + 600] = bytes(600)
    generator.register_invalid(
        "hole_in_middle.mp4", "600 bytes of picture data are zeroed"
    ).write_bytes(data)


def generate_format_cases(generator, temporary_directory):
    short_indices, baseline_path = range(30), generator.directory / "h264_bframes.mp4"
    for name, options, pix_fmt in [
        ("h264_bframes.avi", X264, "yuv420p"),
        ("h264.flv", X264, "yuv420p"),
        ("h264_raw.h264", X264, "yuv420p"),
        ("h264_444.mp4", X264, "yuv444p"),
        ("h264_422_10bit.mkv", X264, "yuv422p10le"),
        ("h264_interlaced.mp4", X264 + " -flags +ildct+ilme", "yuv420p"),
        ("hevc.ts", X265.replace("-tag:v hvc1 ", ""), "yuv420p"),
        ("mpeg2.mpg", "-c:v mpeg2video -q:v 2 -bf 2", "yuv420p"),
        ("mpeg2.vob", "-c:v mpeg2video -q:v 2 -bf 2", "yuv420p"),
        ("mpeg2.mxf", "-c:v mpeg2video -q:v 2 -bf 2", "yuv420p"),
        ("wmv2.wmv", "-c:v wmv2 -q:v 2", "yuv420p"),
        ("mjpeg.avi", "-c:v mjpeg -q:v 2", "yuvj422p"),
        ("prores.mov", "-c:v prores_ks", "yuv422p10le"),
        ("ffv1_rgb.mkv", "-c:v ffv1", "bgr0"),
        ("png_alpha.mov", "-c:v png", "rgba"),
        ("vp8.webm", "-c:v libvpx -crf 8 -b:v 2M", "yuv420p"),
    ]:
        generator.encode_video(
            generator.register_valid(name, options, short_indices),
            options,
            short_indices,
            pix_fmt=pix_fmt,
        )
    for name, fps in [("fps_1.mp4", "1"), ("fps_half.mkv", "1/2"), ("fps_240.mp4", "240")]:
        generator.encode_video(
            generator.register_valid(name, f"{fps} frames per second", range(6), fps),
            X264,
            range(6),
            fps,
        )
    path = generator.register_valid(
        "width_48.mp4", "rows are padded by a third", short_indices, size=(48, 32)
    )
    generator.encode_video(
        path,
        "-c:v libx264 -qp 1",
        short_indices,
        input_filter="scale=48:32:flags=neighbor,setsar=1",
    )
    path = generator.register_valid(
        "left_crop.mp4", "the stream hides 16 columns on the left", short_indices
    )
    generator.encode_video(
        path, X264 + ":crop-rect=16,0,0,0", short_indices, input_filter="pad=iw+16:ih:16:0"
    )
    tags = "-colorspace bt2020nc -color_primaries bt2020 -color_trc bt2020-10"
    path = generator.register_valid("bt2020.mp4", "the BT.2020 matrix", short_indices)
    generator.encode_video(
        path, f"{X264} {tags}", short_indices, color_options="out_color_matrix=bt2020"
    )

    generator.encode_video(temporary_directory / "same_size.ts", indices=range(50, FRAME_COUNT))
    generator.register_valid(
        "joined.ts", "two concatenated recordings, so the timestamps reset"
    ).write_bytes(
        (temporary_directory / "a.ts").read_bytes()
        + (temporary_directory / "same_size.ts").read_bytes()
    )
    path = generator.register_valid(
        "starts_mid_gop.mkv", "frames 10-24 lack their keyframe", range(25, FRAME_COUNT)
    )
    generator.run_ffmpeg(
        "-i", baseline_path, "-c", "copy", "-copyinkf", "-bsf:v", "noise=drop=lt(n\\,10)", path
    )
    path = generator.register_valid(
        "audio_longer.mkv", "the header's duration is the audio's", duration_seconds=6
    )
    generator.run_ffmpeg(
        "-i", temporary_directory / "audio.m4a", "-i", baseline_path, "-c", "copy", path
    )


def generate_corruption_cases(generator, temporary_directory):
    data = (generator.directory / "vp9.webm").read_bytes()
    middle = len(data) // 2
    generator.register_invalid(
        "hole.webm", "900 zeroed bytes, which the demuxer skips as a gap"
    ).write_bytes(data[:middle] + bytes(900) + data[middle + 900 :])
    data = (generator.directory / "mpeg4.avi").read_bytes()
    generator.register_invalid("half.avi", "partial download").write_bytes(
        data[: len(data) * 6 // 10]
    )

    with av.open(temporary_directory / "faststart.mp4") as container:
        packets = [(p.pos, p.size, p.is_keyframe) for p in container.demux() if p.size]
    data = (temporary_directory / "faststart.mp4").read_bytes()
    generator.register_invalid("last_frames_lost.mp4", "truncated between packets").write_bytes(
        data[: packets[-2][0]]
    )
    start, size, _ = [packet for packet in packets if packet[2]][2]
    generator.register_invalid(
        "damaged_frame.mp4", "corruption inside a frame, which decoders conceal"
    ).write_bytes(data[: start + size // 2] + bytes(size - size // 2) + data[start + size :])

    generator.encode_video(temporary_directory / "whole.mxf", "-c:v mpeg2video -q:v 2")
    data = (temporary_directory / "whole.mxf").read_bytes()
    generator.register_invalid("half.mxf", "partial download").write_bytes(data[: len(data) // 2])
    options = "-map 0:v -map 1:a -c copy -movflags frag_keyframe+empty_moov"
    inputs = [
        "-i",
        generator.directory / "h264_bframes.mp4",
        "-i",
        temporary_directory / "audio.m4a",
    ]
    generator.run_ffmpeg(*inputs, *options.split(), temporary_directory / "fragments.mp4")
    data = (temporary_directory / "fragments.mp4").read_bytes()
    truncation_offset = [match.start() for match in re.finditer(b"moof", data)][2] - 20
    generator.register_invalid(
        "half_fragments.mp4", "truncated inside a fragment's audio"
    ).write_bytes(data[:truncation_offset])

    playlist = "ffconcat version 1.0\nfile h264_bframes.mp4\n"
    generator.register_invalid("playlist.mp4", "it would read another file").write_text(playlist)
    generator.register_invalid("photo.mp4", "a still image").write_bytes(
        (temporary_directory / "cover.jpg").read_bytes()
    )
    generator.encode_video(
        generator.register_invalid("too_wide.mp4", "8,200 pixels"),
        indices=[0],
        input_filter="scale=8200:400",
    )
    generator.encode_video(
        generator.register_invalid("too_long.mkv", "28 hours"), indices=range(100), fps="1/1000"
    )


def generate_edge_cases(directory, temporary_directory):
    generator = VideoGenerator(directory)
    generate_codec_cases(generator)
    generate_timing_cases(generator, temporary_directory)
    generate_geometry_cases(generator, temporary_directory)
    generate_color_cases(generator)
    generate_cover_art_cases(generator, temporary_directory)
    generate_invalid_cases(generator, temporary_directory)
    generate_format_cases(generator, temporary_directory)
    generate_corruption_cases(generator, temporary_directory)
    return generator.expectations


def splice_packet(path, donor_path, packet_index):
    """A copy of `path` in which one packet is that of `donor_path`."""
    output_path = path.with_stem("spliced")
    with av.open(path) as source, av.open(donor_path) as donor, av.open(output_path, "w") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for index, packets in enumerate(zip(source.demux(), donor.demux(), strict=True)):
            packet = packets[index == packet_index]
            if packet.size:
                packet.stream = stream
                output.mux(packet)
    return output_path
