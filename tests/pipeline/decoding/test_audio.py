import av
import numpy as np
import pytest

from tests.support.speech import run_ffmpeg, write_tone_video
from vidground.pipeline.decoding.audio import AudioRequest, iter_audio_blocks
from vidground.pipeline.decoding.probe import probe_file
from vidground.pipeline.errors import VideoError

TONES = [(1, 1.5, 0.5), (3, 3.5, 0.5)]
TONE_EDGES = [1, 1.5, 3, 3.5]


def read_samples(path):
    probe = probe_file(path)
    request = AudioRequest(path, probe.origin_seconds, probe.expected_seconds)
    samples = np.concatenate(list(iter_audio_blocks(request)))
    assert len(samples) == round(16000 * probe.expected_seconds)
    return samples


def find_tone_edges(samples):
    is_loud = np.abs(samples[: len(samples) // 160 * 160]).reshape(-1, 160).max(1) > 0.08
    return list(np.flatnonzero(np.diff(is_loud, prepend=False, append=False)) / 100)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("audio") / "source.mkv"
    return write_tone_video(path, 4, TONES, "-c:a", "pcm_s16le", sample_rate=48000)


@pytest.mark.parametrize(
    ("filename", "options"),
    [
        ("aac.mp4", "-ar 44100 -ac 2"),
        ("opus.mkv", "-c:a libopus -ac 6"),
        ("late_clock.mkv", "-c:a flac -output_ts_offset 100"),
        ("broadcast.ts", "-c:a ac3"),
        ("pcm.avi", "-c:v mpeg4 -c:a pcm_u8 -ar 8000"),
        ("gap.mkv", "-c:a pcm_s16le -af aselect='not(between(t,1.8,2.6))'"),
    ],
)
def test_sounds_are_at_their_playback_times(source, tmp_path, filename, options):
    run_ffmpeg("-i", source, "-c:v", "copy", *options.split(), tmp_path / filename)
    assert find_tone_edges(read_samples(tmp_path / filename)) == pytest.approx(TONE_EDGES, abs=0.03)


@pytest.mark.parametrize(
    ("video_offset", "audio_offset", "expected_shift"), [(0, 2, 2), (0.3, 0, -0.3), (2, 0, 0)]
)
def test_stream_offsets_follow_the_time_rule(
    source, tmp_path, video_offset, audio_offset, expected_shift
):
    inputs = ["-itsoffset", video_offset, "-i", source, "-itsoffset", audio_offset, "-i", source]
    run_ffmpeg(*inputs, "-map", "0:v", "-map", "1:a", "-c", "copy", path := tmp_path / "a.mkv")
    expected = [edge + expected_shift for edge in TONE_EDGES]
    assert find_tone_edges(read_samples(path)) == pytest.approx(expected, abs=0.02)


def test_concatenated_broadcast_continues_across_a_clock_reset_and_a_format_change(
    source, tmp_path
):
    for name, options in [("a", ["-ar", 48000]), ("b", ["-ar", 32000, "-ac", 2])]:
        run_ffmpeg("-i", source, "-c:v", "copy", "-c:a", "mp2", *options, tmp_path / f"{name}.ts")
    path = tmp_path / "joined.ts"
    path.write_bytes((tmp_path / "a.ts").read_bytes() + (tmp_path / "b.ts").read_bytes())
    expected = [*TONE_EDGES, *(edge + 4 for edge in TONE_EDGES)]
    assert find_tone_edges(read_samples(path)) == pytest.approx(expected, abs=0.08)


def test_default_stream_is_decoded_and_stereo_keeps_its_level(source, tmp_path):
    streams = ["-map", "0:v", "-map", "0:a", "-map", "0:a", "-c:v", "copy", "-c:a", "pcm_f32le"]
    filters = ["-filter:a:0", "volume=0", "-filter:a:1", "pan=stereo|c0=c0|c1=c0"]
    dispositions = ["-disposition:a:0", 0, "-disposition:a:1", "default"]
    run_ffmpeg("-i", source, *streams, *filters, *dispositions, path := tmp_path / "a.mkv")
    assert np.quantile(read_samples(path)[17000:23000], 0.99) == pytest.approx(0.5, abs=0.01)


def test_samples_are_continuous_across_blocks(tmp_path):
    path = write_tone_video(tmp_path / "a.mkv", 20, [(0, 20, 0.5)], "-c:a", "pcm_f32le")
    expected = 0.5 * np.sin(2 * np.pi * 440 * np.arange(20 * 16000) / 16000)
    np.testing.assert_allclose(read_samples(path), expected, atol=1e-4)


def test_one_damaged_packet_is_skipped_and_many_are_an_error(source, tmp_path):
    run_ffmpeg("-i", source, "-c:v", "copy", path := tmp_path / "a.mp4")
    with av.open(path) as container:
        extents = [(packet.pos, packet.size) for packet in container.demux(audio=0) if packet.size]

    def damage_packets(selected_extents):
        data = bytearray(path.read_bytes())
        for position, size in selected_extents:
            data[position : position + size] = b"\x55" * size
        path.write_bytes(data)

    damage_packets(extents[100:101])
    assert find_tone_edges(read_samples(path)) == pytest.approx(TONE_EDGES, abs=0.03)
    damage_packets(extents[40:80])
    with pytest.raises(VideoError, match="audio packets are damaged"):
        read_samples(path)
