"""A small sample with sentences and known spans: slow pans over photographs.

photographs/CREDITS.md gives each photograph's origin and licence. The sentences are model-written.
"""

import json
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import av
from PIL import Image

from vidground.pipeline.errors import InputError

PHOTOGRAPH_DIRECTORY = Path(__file__).with_name("photographs")
WIDTH, HEIGHT, FPS = 480, 270, 24
ENCODERS = ["siglip", "distilbert", "bert"]

SENTENCES = {
    "astronaut": "an astronaut in an orange suit smiles beside a flag",
    "camera": "a man in a dark coat looks through a camera on a tripod",
    "chelsea": "a tabby cat with green eyes",
    "coffee": "a cup of coffee on a red saucer",
    "coins": "rows of old coins on a dark background",
    "hubble_deep_field": "galaxies scattered across deep space",
    "rocket": "a rocket stands on its launch pad at dusk",
    "brick": "a wall of grey bricks",
    "grass": "a close view of grass",
}
# Each video's scenes: a photograph, and the seconds for which it is shown.
VIDEOS = {
    "space": [("rocket", 5), ("astronaut", 4), ("hubble_deep_field", 6)],
    "home": [("coffee", 4), ("chelsea", 6), ("coins", 3)],
    "outdoors": [("grass", 3), ("camera", 5), ("brick", 4)],
}


@dataclass(frozen=True)
class SampleDataset:
    video_directory: Path
    annotations_path: Path


def build_sample(output_directory: Path = Path("sample")) -> SampleDataset:
    """Write the sample. Existing files are kept, so that a second run has nothing to extract."""
    sample = SampleDataset(
        output_directory.absolute() / "videos", output_directory.absolute() / "annotations.json"
    )
    writers = {sample.video_directory / f"{name}.mp4": _write_video for name in VIDEOS}
    writers[sample.annotations_path] = _write_annotations
    try:
        for path, write in writers.items():
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                with TemporaryDirectory(prefix=".", dir=path.parent) as staging_directory:
                    write(Path(staging_directory, path.name))
                    Path(staging_directory, path.name).replace(path)
    except OSError as error:
        raise InputError(
            f"Cannot write the sample to {output_directory}: {error.strerror}."
        ) from error
    return sample


def _write_annotations(path: Path) -> None:
    annotations = {}
    for name, scenes in VIDEOS.items():
        edges = [0, *accumulate(seconds for _, seconds in scenes)]
        annotations[name] = {
            "duration": edges[-1],
            "timestamps": list(pairwise(edges)),
            "sentences": [SENTENCES[photograph] for photograph, _ in scenes],
        }
    path.write_text(json.dumps(annotations, indent=1), encoding="utf-8")


def _write_video(path: Path) -> None:
    with av.open(str(path), "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("libx264", rate=FPS, options={"preset": "veryfast"})
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = WIDTH, HEIGHT, "yuv420p"
        for photograph, seconds in VIDEOS[path.stem]:
            image = Image.open(PHOTOGRAPH_DIRECTORY / f"{photograph}.jpg").convert("RGB")
            scale = 0.9 * min(image.width / WIDTH, image.height / HEIGHT)
            width, height = WIDTH * scale, HEIGHT * scale
            for index in range(seconds * FPS):
                fraction = index / (seconds * FPS)
                left, top = (
                    (image.width - width) * fraction,
                    (image.height - height) * 0.6 * fraction,
                )
                box = left, top, left + width, top + height
                cropped = image.resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR, box)
                container.mux(stream.encode(av.VideoFrame.from_image(cropped)))
        container.mux(stream.encode())
