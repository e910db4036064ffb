"""A tiny untrained Whisper, stubs of the speech networks, and videos with audio."""

import subprocess

import imageio_ffmpeg
import torch
from torch import nn

from vidground.extractors.sampling import SAMPLE_RATE
from vidground.extractors.speech.voice_activity import FRAME_SAMPLES
from vidground.extractors.speech.whisper_encoder import STATE_SAMPLES, STATE_SECONDS
from vidground.extractors.speech.whisper_generation import TextSegment, WindowTranscript

WHISPER_WIDTH = 16
TEXT_TOKENS = [f"Ġword{index}" for index in range(40)]
SPECIAL_TOKENS = [
    f"<|{name}|>"
    for name in (
        *("endoftext", "startoftranscript", "en", "de"),
        *("translate", "transcribe", "nospeech", "notimestamps"),
    )
]
TIMESTAMP_COUNT = 1501


def save_whisper(directory):
    """Return the model, whose vocabulary has the layout of the published ones."""
    import transformers

    vocabulary = {token: index for index, token in enumerate(TEXT_TOKENS + SPECIAL_TOKENS)}
    end_id, start_id = vocabulary["<|endoftext|>"], vocabulary["<|startoftranscript|>"]
    token_ids = {"decoder_start_token_id": start_id}
    token_ids |= dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], end_id)
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 24}
    config = transformers.WhisperConfig(
        vocab_size=len(vocabulary) + TIMESTAMP_COUNT,
        d_model=WHISPER_WIDTH,
        max_target_positions=48,
        init_std=0.3,
        begin_suppress_tokens=None,
        **{f"{part}_{key}": size for part in ("encoder", "decoder") for key, size in sizes.items()},
        **token_ids,
    )
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=0.1)
    model.proj_out.weight[: len(TEXT_TOKENS)] *= 4  # so that text competes with the timestamps
    model.generation_config = transformers.GenerationConfig(
        is_multilingual=True,
        lang_to_id={token: vocabulary[token] for token in ("<|en|>", "<|de|>")},
        task_to_id={task: vocabulary[f"<|{task}|>"] for task in ("translate", "transcribe")},
        no_timestamps_token_id=vocabulary["<|notimestamps|>"],
        max_initial_timestamp_index=50,
        suppress_tokens=[3, *range(start_id, len(vocabulary))],
        **token_ids,
    )
    model.save_pretrained(directory)
    transformers.WhisperTokenizer(vocabulary, []).save_pretrained(directory)
    return model


class AmplitudeNetwork(nn.Module):
    """In place of `StateNetwork`: each state is the peak amplitude of its samples."""

    def forward(self, windows):
        return windows[:, 0].unflatten(1, (-1, STATE_SAMPLES)).abs().amax(2, keepdim=True)


class AmplitudeGenerator(nn.Module):
    """In place of `WhisperGenerator`: a sound of amplitude 0.3 is the segment "level 3"."""

    def forward(self, states, languages, on_step):
        on_step()
        return [self._transcribe(window[:, 0]) for window in states]

    def _transcribe(self, amplitudes):
        is_loud = nn.functional.pad(amplitudes > 0.05, (1, 1))
        segments = [
            TextSegment(
                start * STATE_SECONDS,
                end * STATE_SECONDS,
                f"level {amplitudes[start:end].median() * 10:.0f}",
            )
            for start, end in is_loud.diff().nonzero().view(-1, 2).tolist()
        ]
        return WindowTranscript(segments, "en", 1.0, is_complete=True)


def detect_loud_frames(samples, state):
    """In place of `VoiceActivityDetector`."""
    return (samples.view(-1, FRAME_SAMPLES).abs().amax(1) > 0.05).float(), state


def run_ffmpeg(*arguments):
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", "-y", *map(str, arguments)]
    subprocess.run(command, check=True)


def write_tone_video(path, duration_seconds, tones, *options, sample_rate=SAMPLE_RATE):
    """Each of `tones` is (start seconds, end seconds, amplitude)."""
    envelope = "+".join(f"{level}*between(t,{start},{end})" for start, end, level in tones) or "0"
    audio = f"aevalsrc='({envelope})*sin(2*PI*440*t)':s={sample_rate}:d={duration_seconds}"
    video = f"color=gray:s=32x32:r=10:d={duration_seconds}"
    path.parent.mkdir(parents=True, exist_ok=True)
    run_ffmpeg("-f", "lavfi", "-i", video, "-f", "lavfi", "-i", audio, *options, path)
    return path
