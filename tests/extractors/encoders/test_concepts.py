import torch
from torchvision.models import video

from tests.support.tiny_models import initialize_nonzero_weights, load_photo_window
from vidground.extractors.registry import create_encoder


def test_probabilities_match_torchvision(tmp_path):
    published = video.R2Plus1D_18_Weights.KINETICS400_V1
    model, path = initialize_nonzero_weights(video.r2plus1d_18()), tmp_path / "r2plus1d.pth"
    torch.save(model.state_dict(), path)
    encoder, window = create_encoder("concepts", {"weights": str(path)}), load_photo_window(4, 48)
    transforms = published.transforms()
    assert encoder.get_weight_source().origin == published.url
    assert encoder.get_resize().size == tuple(transforms.resize_size)
    assert encoder.get_resize().crop == tuple(transforms.crop_size)
    transforms.resize_size = transforms.crop_size = [48, 48]
    expected = model(transforms(window.permute(0, 1, 4, 2, 3))).softmax(1)
    torch.testing.assert_close(encoder.load_network()(window), expected, atol=1e-6, rtol=1e-3)
