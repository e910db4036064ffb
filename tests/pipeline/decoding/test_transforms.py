import random

import av
import numpy as np
import pytest
import torch
from PIL import Image

from vidground.extractors.encoders.ade20k import SegmenterResize
from vidground.extractors.sampling import Resize
from vidground.pipeline.decoding.frames import LUMA_WEIGHTS, Geometry, PixelLayout
from vidground.pipeline.decoding.transforms import (
    convert_to_rgb,
    transform_batch,
    transform_each_frame,
)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize(("size", "scaled"), [((360, 640), (256, 455)), ((203, 97), (536, 256))])
def test_resize_matches_pil(size, scaled, mode):
    pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), dtype=np.uint8)
    resize = Resize(short_side=256, crop=(224, 224), filter=mode)
    actual = Geometry(*size).transform_frame(pixels, resize)
    image = Image.fromarray(pixels).resize(scaled[::-1], Image.Resampling[mode.upper()])
    top, left = ((side - 224) // 2 for side in scaled)
    expected = np.asarray(image)[top : top + 224, left : left + 224]
    assert np.abs(actual.astype(int) - expected).max() <= 2


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize("color_space", LUMA_WEIGHTS)
def test_color_conversion_matches_ffmpeg_for_saturated_colors(color_space, full_range, device):
    planes = np.random.default_rng(0).integers(0, 256, (96, 128), dtype=np.uint8)
    frame = av.VideoFrame.from_ndarray(planes, format="yuv420p")
    frame.colorspace, frame.color_range = color_space, 1 + full_range
    expected = frame.reformat(format="rgb24", threads=1).to_ndarray()
    interleaved = np.append(planes[:64], planes[64:].reshape(2, -1).T)
    for pixel_format, data in (("yuv420p", planes), ("nv12", interleaved)):
        layout = PixelLayout(pixel_format, 64, 128, color_space, full_range)
        rgb = convert_to_rgb(torch.from_numpy(data).view(1, -1).to(device), layout, torch.float16)
        errors = np.abs(rgb[0].movedim(0, -1).cpu().numpy() - expected)
        assert errors.max() <= 1
        assert errors.mean() < 0.02


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_batch_transform_matches_per_frame_transform_for_any_geometry(dtype, device):
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)
    for _ in range(40):
        layout = PixelLayout("rgb24", rng.randint(20, 90), rng.randint(20, 90))
        flags = (rng.random() < 0.5 for _ in range(3))
        geometry = Geometry(rng.randint(20, 90), rng.randint(20, 90), *flags)
        filter_name = rng.choice(["bilinear", "bicubic"])
        resizes = [
            Resize(),
            Resize(short_side=32, crop=(27, 27), filter=filter_name),
            Resize(size=(25, 41), crop=(20, 22), filter=filter_name),
            SegmenterResize(short_side=50),
        ]
        selection = {resize: sorted(rng.sample(range(5), rng.randint(1, 5))) for resize in resizes}
        pixels = torch.randint(
            64, 192, (5, layout.size_bytes), dtype=torch.uint8, generator=generator
        )
        actual = transform_batch(pixels.to(device), layout, geometry, selection, dtype)
        for resize, frames in transform_each_frame(pixels, layout, geometry, selection).items():
            for index, expected in frames.items():
                errors = actual[resize][index].cpu().float() - expected
                assert errors.abs().max() <= 2
                assert errors.mean().abs() < 0.2
