import io
import os
from pathlib import Path
from unittest.mock import Mock

import av
import numpy as np
import pytest
from PIL import Image

import vidground
from tests.support import edge_case_videos
from vidground.grounding.search.moments import Moment, cut_clips
from vidground.pipeline.decoding.bitstream import BitstreamInspector
from vidground.pipeline.errors import InputError, VideoError
from vidground.pipeline.videos.discovery import VideoFile
from vidground.pipeline.videos.transcoding import CLIP, SEGMENT, THUMBNAIL, open_transcoder

START_SECONDS, END_SECONDS = 1.73, 2.53  # frames 43 to 62


@pytest.fixture
def maker(tmp_path):
    return edge_case_videos.VideoGenerator(tmp_path)


def create_transcoder(path, frame_rate=None):
    return open_transcoder(VideoFile("id", path, 0, frame_rate).create_record(None))


def read_frame_indices(data):
    with av.open(io.BytesIO(data)) as container:
        return [
            edge_case_videos.read_frame_index(f.to_ndarray(format="rgb24"))
            for f in container.decode(video=0)
        ]


@pytest.mark.parametrize(
    ("name", "options", "media_type"),
    [
        ("-a 100% [é]:'.mp4", edge_case_videos.X264_OPEN_GOP, "video/mp4"),
        ("late.mkv", f"{edge_case_videos.X264} -output_ts_offset 5", None),
        ("broadcast.ts", edge_case_videos.X264, None),
        ("old.avi", edge_case_videos.X264, None),
        ("no_clock.h264", edge_case_videos.X264, None),
    ],
)
def test_clip_contains_exactly_the_requested_frames(maker, tmp_path, name, options, media_type):
    maker.encode_video(tmp_path / name, options, range(70))
    transcoder = create_transcoder(tmp_path / name)
    assert read_frame_indices(transcoder.render(START_SECONDS, END_SECONDS, CLIP)) == list(
        range(43, 63)
    )
    assert transcoder.media_type == media_type


def test_image_directory_is_transcoded_like_a_file(tmp_path):
    for index in range(70):
        pixels = np.frombuffer(edge_case_videos.render_frame(index), np.uint8).reshape(
            edge_case_videos.HEIGHT, -1, 3
        )
        Image.fromarray(pixels).save(tmp_path / f"%d_{index + 1}.bmp")
    transcoder = create_transcoder(tmp_path, 25)
    assert read_frame_indices(transcoder.render(START_SECONDS, END_SECONDS, SEGMENT)) == list(
        range(43, 63)
    )
    with Image.open(
        io.BytesIO(transcoder.render(START_SECONDS, END_SECONDS, THUMBNAIL))
    ) as thumbnail:
        assert edge_case_videos.read_frame_index(np.asarray(thumbnail)) == 43


def test_audio_stays_synchronized_and_is_padded_with_silence(maker, tmp_path):
    beep = "aevalsrc='sin(3000*t)*gte(t,2)':d=2.2"
    maker.encode_video(tmp_path / "mute.mp4", indices=range(150))
    maker.run_ffmpeg(
        "-i", tmp_path / "mute.mp4", "-f", "lavfi", "-i", beep, "-c:v", "copy", tmp_path / "a.mp4"
    )

    def get_audible_times(start, end):
        with av.open(
            io.BytesIO(create_transcoder(tmp_path / "a.mp4").render(start, end, CLIP))
        ) as clip:
            frames = list(clip.decode(audio=0))
        samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
        assert len(samples) / frames[0].rate == pytest.approx(end - start, abs=0.05)
        return np.flatnonzero(np.abs(samples) > 0.3) / frames[0].rate

    assert get_audible_times(START_SECONDS, END_SECONDS)[[0, -1]] == pytest.approx(
        [2 - START_SECONDS, 2.2 - START_SECONDS], abs=0.02
    )
    assert len(get_audible_times(5, 6)) == 0


def test_invalid_range_and_changed_or_missing_file_are_rejected(maker, tmp_path):
    path = tmp_path / "a.mp4"
    maker.encode_video(path, indices=range(5))
    record = VideoFile("a", path, 0).create_record(None)
    with pytest.raises(InputError, match="Cannot cut from 2"):
        open_transcoder(record).render(2, 1, CLIP)
    with pytest.raises(VideoError, match=r"at 9\.0 s"):
        open_transcoder(record).render(9, 10, CLIP)
    path.write_bytes(path.read_bytes() + bytes(8))
    with pytest.raises(VideoError, match="has changed"):
        open_transcoder(record)
    path.unlink()
    with pytest.raises(VideoError, match="missing"):
        open_transcoder(record)


def read_frames(data):
    with av.open(io.BytesIO(data)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


@pytest.mark.parametrize(
    ("suffix", "codecs", "media_type"),
    [
        ("mp4", "-c:v libx264 -c:a aac", "video/mp4"),
        ("mkv", "-c:v libx264 -c:a flac", "video/webm"),
        ("ts", "-c:v libx264 -c:a aac", None),
        ("nut", "-c:v mpeg4 -q:v 2 -c:a pcm_s16le", None),
    ],
)
def test_held_frames_and_audio_follow_the_store_timeline(
    maker, tmp_path, suffix, codecs, media_type
):
    """Frames last from 3 to 5.8 s, and the audio from 0 to 25 s, with a beep from 1 to 1.2 s."""
    path, beep = tmp_path / f"a.{suffix}", "aevalsrc='sin(3000*t)*between(t,1,1.2)':d=25:s=8000"
    maker.encode_video(tmp_path / "mute.mp4", indices=range(70))
    inputs = ["-itsoffset", 3, "-i", tmp_path / "mute.mp4", "-f", "lavfi", "-i", beep]
    maker.run_ffmpeg(*inputs, "-fps_mode", "passthrough", "-g", 10, *codecs.split(), path)
    transcoder, starts = create_transcoder(path), [0.5, 2.9, 4.7, 5.7, 24]
    assert transcoder.media_type == media_type
    expected = vidground.sample_frames(path, [t + k / 25 for t in starts for k in range(10)])
    clips = [transcoder.render(start, start + 0.4, CLIP) for start in starts]
    assert [index for clip in clips for index in read_frame_indices(clip)] == [
        edge_case_videos.read_frame_index(frame) for frame in expected
    ]
    with av.open(io.BytesIO(transcoder.render(0.5, 1.5, CLIP))) as clip:
        samples = np.concatenate([frame.to_ndarray()[0] for frame in clip.decode(audio=0)])
    beep_seconds = 0.5 + np.argmax(np.abs(samples) > 0.3) / 8000
    assert beep_seconds == pytest.approx(1, abs=0.15)  # AAC's priming lasts 0.128 s at this rate
    assert len(read_frames(transcoder.render(24, 28, CLIP))) < 35


def test_latin1_paths_are_cut(maker, tmp_path):
    name = os.fsdecode(b"caf\xe9")
    maker.encode_video(tmp_path / f"{name}.mp4", indices=range(5))
    moment = Moment(
        name, 0, 0.08, 1, VideoFile(name, tmp_path / f"{name}.mp4", 0).create_record(None)
    )
    [clip] = cut_clips([moment], tmp_path / name)
    assert read_frame_indices(clip.read_bytes()) == [0, 1]


def test_opening_an_indexed_file_does_not_scan_it(maker, tmp_path, monkeypatch):
    maker.encode_video(tmp_path / "a.mp4", indices=range(70))
    classify_packet = Mock(return_value=(False, False))
    monkeypatch.setattr(BitstreamInspector, "classify_packet", classify_packet)
    create_transcoder(tmp_path / "a.mp4").render(1, 1.1, THUMBNAIL)
    assert classify_packet.call_count == 1


@pytest.mark.parametrize("case", ["crop.mp4", "crop.mkv", "theora.ogv", "hdr.mp4"])
def test_clips_and_thumbnails_equal_sampled_frames(maker, tmp_path, case):
    crop = ["-i", Path(__file__).parents[1] / "decoding" / "container_crop.mp4", "-c", "copy"]
    repeats = "color=red:s=64x48:r=10:d=3,drawbox=c=white:t=fill:enable='gte(t,1)'"
    hdr = "color=0x947060:s=64x64:d=1,scale=out_color_matrix=bt2020,format=yuv420p10le,"
    hdr += "setparams=colorspace=bt2020nc:color_primaries=bt2020:color_trc=smpte2084"
    metadata = "master-display=G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)L(40000000,1)"
    x265 = ["-c:v", "libx265", "-x265-params", f"log-level=0:{metadata}"]
    arguments, times = {
        "theora.ogv": (["-f", "lavfi", "-i", repeats, "-c:v", "libtheora"], [0.9, 1, 2.9]),
        "hdr.mp4": (["-f", "lavfi", "-i", hdr, *x265], [0]),
    }.get(case, (crop, [0]))
    maker.run_ffmpeg(*arguments, tmp_path / case)
    transcoder = create_transcoder(tmp_path / case)
    assert transcoder.media_type is None
    for seconds, expected in zip(
        times, vidground.sample_frames(tmp_path / case, times), strict=True
    ):
        for profile in [THUMBNAIL] if transcoder.is_hdr else [CLIP, THUMBNAIL]:  # HDR is slow
            actual = read_frames(transcoder.render(seconds, seconds + 0.01, profile))[0]
            assert np.abs(actual - expected.astype(int)).mean() < 6
