"""Features in .pt files, as NumPy arrays, since `storage` has no torch."""

from pathlib import Path


def load_torch_file(path: Path) -> object:
    """Load with `weights_only=True`, memory-mapped where the format allows. Raises ValueError."""
    # Imported here, so that only an import of .pt files loads torch.
    import torch

    from vidground.extractors.errors import WeightsError
    from vidground.extractors.weights.checkpoints import read_checkpoint

    def convert(value: object) -> object:
        if isinstance(value, dict):
            return {name: convert(item) for name, item in value.items()}
        if not isinstance(value, torch.Tensor):
            return value
        is_numpy_float = value.dtype in (torch.float16, torch.float32, torch.float64)
        tensor = value.float() if value.is_floating_point() and not is_numpy_float else value
        return tensor.to_dense().numpy(force=True)

    try:
        return convert(read_checkpoint(path, mmap=True))
    except (WeightsError, TypeError) as error:
        raise ValueError(
            "it is truncated, or holds other objects than tensors and dictionaries. Those are not "
            "loaded, since they can run code: convert NumPy arrays with torch.from_numpy."
        ) from error
