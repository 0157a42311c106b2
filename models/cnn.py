"""A small CNN: under 1M parameters on CIFAR-100, where it should score 50-70%.

python -m bench run --models cnn

The whitening stem, the identity initialization, alternating flips and Muon on the filters follow Keller Jordan's
airbench ("94% on CIFAR-10 in 3.29 Seconds on a Single GPU", 2024).
"""

from dataclasses import replace

from torch import Tensor, nn

from bench import CNN_RECIPE, ModelEntry, whiten_patches


def block(inputs: int, outputs: int, kernel: int = 3, pool: bool = False) -> nn.Sequential:
    # Pooling first reduces the input of the normalization and the activation by a factor of 4.
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False),
        nn.MaxPool2d(2, ceil_mode=True) if pool else nn.Identity(),
        nn.BatchNorm2d(outputs, momentum=0.3),
        nn.SiLU(),
    )


class Cnn(nn.Module):
    def __init__(self, input_shape: tuple[int, ...], outputs: int, width: int = 48) -> None:
        super().__init__()
        channels, min_size, mid_channels = input_shape[0], min(input_shape[1:]), 8 * width // 3
        self.stem = nn.Conv2d(channels, 8 * channels, 2, stride=2 if min_size > 16 else 1)
        self.first = block(8 * channels, width, pool=True)
        self.second = block(width, mid_channels, pool=True)
        self.residual = block(mid_channels, mid_channels)
        self.third = block(mid_channels, 4 * width)
        self.wide = block(4 * width, 16 * width, kernel=1)
        self.head = nn.Linear(16 * width, outputs)
        # Freezing the stem avoids a backward pass at the highest resolution.
        self.stem.requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:  # (3, 32, 32)
        features = self.stem(images).relu_()  # (24, 16, 16)
        features = self.first(features)  # (48, 8, 8)
        features = self.second(features)  # (128, 4, 4)
        features = features + self.residual(features)
        features = self.wide(self.third(features))  # (768, 4, 4)
        # Average in NHWC order, so that the gradient has the channels_last memory format of the layers.
        return self.head(features.permute(0, 2, 3, 1).mean((1, 2)))


def initialise(model: Cnn, images: Tensor) -> None:
    """Initialize the stem to whiten 2 x 2 patches, and the blocks to the identity.

    The stem contains each whitening filter with both signs, so its ReLU discards no information.
    """
    whiten_patches(model.stem, images)
    for layer in (model.first, model.second, model.third, model.wide):
        weight = layer.get_parameter("0.weight")
        nn.init.dirac_(weight[: weight.shape[1]])


# Increasing only `epochs` overfits. `resize` upsamples the images, so each filter trains on more spatial locations.
# The high `muon_lr` also regularizes: halving it improves training accuracy but reduces validation accuracy.
LONG = replace(
    CNN_RECIPE,
    epochs=46,
    lr=0.004,
    muon_lr=0.11,
    hold=0.3,
    shift=3,
    warp=0.12,
    jitter=0.2,
    cutout=0.3,
    resize=48,
)

CNN = ModelEntry(
    name="cnn",
    build=Cnn,
    description="A small residual CNN with a whitening stem",
    recipes={"tuned": CNN_RECIPE, "long": LONG},
    images_only=True,
    initialise=initialise,
    bands={"cifar100": (0.50, 0.70)},
)
