"""One video's path from its audio and subtitles to each speech set's rows and transcript."""

from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from threading import Event

import torch

from vidground.extractors.encoders.speech import SpeechEncoder, TranscriptEncoder
from vidground.extractors.runtime.runner import Features, Runner
from vidground.extractors.sampling import SAMPLE_RATE
from vidground.pipeline.decoding.audio import AudioRequest
from vidground.pipeline.decoding.probe import Probe
from vidground.pipeline.decoding.subtitles import SubtitleRequest, normalize_cues
from vidground.pipeline.decoding.worker.client import DecoderProcess
from vidground.pipeline.errors import VideoError
from vidground.pipeline.extraction.batching import Batcher
from vidground.pipeline.extraction.decoder_pool import DecoderPool
from vidground.pipeline.extraction.request import ExtractionRequest
from vidground.pipeline.extraction.speech.recognition import Recognizer, VideoRecognition
from vidground.pipeline.extraction.speech.rows import StateEncoding, TextEmbedder
from vidground.pipeline.videos.discovery import VideoFile
from vidground.pipeline.videos.sidecars import compute_sidecar_digest, find_sidecar, parse_sidecar
from vidground.storage.records import FeatureSet
from vidground.storage.transcripts import Transcript

type _AudioConsumer = StateEncoding | VideoRecognition


class SpeechModel:
    """The networks of one speech set. `recognizer` and `embedder` are None for `whisper`."""

    def __init__(
        self,
        encoder: SpeechEncoder,
        device: torch.device,
        request: ExtractionRequest,
        stopping: Event,
    ) -> None:
        batch_size = encoder.cpu_batch_size if device.type == "cpu" else encoder.gpu_batch_size
        batch_size = min(request.batch_size or batch_size, batch_size)
        self.runner = Runner(encoder, device, request.precision, batch_size)
        self.width = encoder.get_feature_width()
        self.recognizer: Recognizer | None = None
        self.embedder: TextEmbedder | None = None
        if isinstance(encoder, TranscriptEncoder):
            self.recognizer = Recognizer(
                self.runner, request.precision, request.batch_size, stopping
            )
            sentence_runner = Runner(encoder.get_sentence_encoder(), device, "float32")
            self.embedder = TextEmbedder(encoder, sentence_runner)


class SpeechEncoding:
    """Decodes a video's audio at most once, and only if a set needs it.

    Damaged audio or subtitles fail only the sets that read them, which are the keys of `errors`.
    """

    def __init__(
        self,
        models: Mapping[FeatureSet, SpeechModel],
        batcher: Batcher,
        decoders: DecoderPool,
        video: VideoFile,
        probe: Probe,
        duration_seconds: float,
    ) -> None:
        self.models, self._batcher, self._decoders = models, batcher, decoders
        self._video, self._probe, self._duration_seconds = video, probe, duration_seconds
        self.errors: dict[FeatureSet, VideoError] = {}
        self._states: dict[FeatureSet, StateEncoding] = {}
        self._recognitions: dict[FeatureSet, VideoRecognition] = {}
        self._transcripts: dict[FeatureSet, Transcript] = {}

    def read_inputs(self, on_progress: Callable[[float], None]) -> None:
        """Read the subtitles, and submit the audio. `on_progress` gets the seconds decoded."""
        for feature_set, model in self.models.items():
            if model.recognizer is None:
                self._states[feature_set] = StateEncoding(model.runner, self._batcher)
                continue
            try:
                self._transcripts[feature_set] = transcript = self._read_subtitles(feature_set)
            except VideoError as error:
                self.errors[feature_set] = error
                continue
            if not transcript.cues and self._probe.has_audio:
                self._recognitions[feature_set] = VideoRecognition(model.recognizer, self._batcher)
        consumers: dict[FeatureSet, _AudioConsumer] = {**self._states, **self._recognitions}
        if consumers and self._probe.has_audio:
            try:
                self._decoders.call(partial(self._stream_audio, consumers.values(), on_progress))
            except VideoError as error:
                self.errors |= dict.fromkeys(consumers, error)

    def collect_results(self, feature_set: FeatureSet) -> tuple[Features, Transcript | None]:
        """Wait for the set's last batch, and return its rows and transcript."""
        model, duration_seconds = self.models[feature_set], self._duration_seconds
        if model.embedder is None:
            return self._states[feature_set].collect_rows(duration_seconds, model.width), None
        transcript = self._transcripts[feature_set]
        if recognition := self._recognitions.get(feature_set):
            recognized = recognition.collect_transcript(duration_seconds)
            transcript = replace(recognized, sidecar_digest=transcript.sidecar_digest)
        rows = model.embedder.compute_rows(transcript.cues, duration_seconds, self._batcher)
        return rows, transcript

    def _read_subtitles(self, feature_set: FeatureSet) -> Transcript:
        """The sidecar's cues, or else the track's. A source without speech is passed over."""
        digest = None
        if sidecar := find_sidecar(self._video.path, feature_set):
            digest = compute_sidecar_digest(data := sidecar.read_bytes())
            if cues := normalize_cues(parse_sidecar(data, sidecar.path), self._duration_seconds):
                return Transcript(cues, "sidecar", sidecar.language, digest)
        if feature_set.settings["subtitles"] and self._probe.has_subtitles:
            request = SubtitleRequest(self._video.path, self._probe.origin_seconds)
            raw_cues = self._decoders.call(lambda decoder: decoder.read_subtitle_track(request))
            if cues := normalize_cues(raw_cues, self._duration_seconds):
                return Transcript(cues, "track", None, digest)
        return Transcript((), "none", None, digest)

    def _stream_audio(
        self,
        consumers: Collection[_AudioConsumer],
        on_progress: Callable[[float], None],
        decoder: DecoderProcess,
    ) -> None:
        request = AudioRequest(self._video.path, self._probe.origin_seconds, self._duration_seconds)
        sample_count = 0
        with closing(decoder.decode_audio(request)) as blocks:
            for samples in blocks:
                for consumer in consumers:
                    consumer.add_samples(samples)
                sample_count += len(samples)
                on_progress(sample_count / SAMPLE_RATE)
        for consumer in consumers:
            consumer.flush()
