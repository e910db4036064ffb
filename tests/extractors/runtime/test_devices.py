import pytest
import torch

from vidground.extractors.errors import EncoderError
from vidground.extractors.runtime.devices import select_device, translate_memory_errors


@pytest.fixture
def simulate_gpu(monkeypatch, tmp_path):
    def simulate(name, capability=(9, 0), is_available=True, cuda_version="13.0", gpu_count=1):
        program = tmp_path / "nvidia-smi"
        program.write_text(f"#!/bin/sh\necho '{name}, 535.54'\n" if name else "#!/bin/sh\nexit 9\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.version, "cuda", cuda_version)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: is_available)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(
            torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_86", "sm_90a", "sm_100"]
        )

    return simulate


@pytest.mark.parametrize("device_name", ["auto", "cuda", "cuda:0"])
@pytest.mark.parametrize(
    ("gpu", "message"),
    [
        ({"name": "A100", "is_available": False}, r"A100 \(driver 535\.54\).*too old.*whl/cu126`"),
        ({"name": "V100", "capability": (7, 0)}, r"V100.*capability 7\.0.*whl/cu126`"),
        ({"name": "RTX 5090", "capability": (12, 0)}, r"RTX 5090.*12\.0.*torchvision`"),
        (
            {"name": "H100", "is_available": False, "cuda_version": None, "gpu_count": 0},
            r"H100.*no CUDA support.*torchvision`",
        ),
    ],
)
def test_unusable_gpu_is_named_with_the_wheel_to_install(simulate_gpu, device_name, gpu, message):
    simulate_gpu(**gpu)
    with pytest.raises(EncoderError, match=f"{message}.*--device cpu"):
        select_device(device_name)
    assert select_device("cpu") == torch.device("cpu")


@pytest.mark.parametrize("capability", [(7, 5), (8, 9), (9, 0), (10, 3)])
def test_auto_selects_a_supported_gpu(simulate_gpu, capability):
    simulate_gpu("GPU", capability)
    assert select_device() == torch.device("cuda")


@pytest.mark.parametrize("cuda_version", ["13.0", None])
def test_auto_selects_the_cpu_without_a_gpu(simulate_gpu, cuda_version):
    simulate_gpu(None, is_available=False, cuda_version=cuda_version, gpu_count=0)
    assert select_device() == torch.device("cpu")
    with pytest.raises(EncoderError, match="detects 0 CUDA GPUs"):
        select_device("cuda")


def test_only_allocation_failures_become_memory_errors(device):
    with (
        pytest.raises(EncoderError, match=r"Training ran out of memory\. Lower it"),
        translate_memory_errors("Training", "Lower it"),
    ):
        torch.empty(1 << 60, dtype=torch.uint8, device=device)
    with pytest.raises(RuntimeError, match="negative"), translate_memory_errors("Training", ""):
        torch.empty(-1)
