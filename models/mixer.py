"""A small MLP-Mixer: no convolutions, but weights shared between patches.

python -m bench run --models mixer
"""

from torch import nn

from bench import ModelEntry


def build(input_shape: tuple[int, ...], outputs: int, width: int = 128, depth: int = 4) -> nn.Module:
    from timm.models import MlpMixer

    channels, *image_size = input_shape
    patch_size = max(min(image_size) // 7, 2)  # About 8 patches per side.
    return MlpMixer(outputs, tuple(image_size), channels, patch_size, num_blocks=depth, embed_dim=width)


MIXER = ModelEntry("mixer", build, "A small MLP-Mixer, built on timm", images_only=True)
