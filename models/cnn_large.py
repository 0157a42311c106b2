"""A speedrun-style CNN: about 75% accuracy on CIFAR-100 in 10 epochs.

python -m bench run --models cnn-large --measure accuracy

The three groups, their kernels and the head follow the entries of the AIDDA CIFAR-100 speedrun, which build on Keller
Jordan's airbench ("94% on CIFAR-10 in 3.29 Seconds on a Single GPU", 2024).
"""

from torch import Tensor, nn

from bench import ModelEntry, Recipe, whiten_patches

LOGIT_SCALE = 0.14


def layer(inputs: int, outputs: int, kernel: int, pool: bool = False) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, padding=(kernel - 1) // 2, bias=False),
        nn.MaxPool2d(2) if pool else nn.Identity(),
        nn.BatchNorm2d(outputs, momentum=0.4),
        nn.SiLU(),
    )


class Group(nn.Module):
    """A convolution block that halves the feature map if `pool` is set, followed by a two-layer residual block."""

    def __init__(self, inputs: int, outputs: int, kernel: int, inner: int, inner_kernel: int, pool: bool) -> None:
        super().__init__()
        self.entry = layer(inputs, outputs, kernel, pool)
        self.pair = nn.Sequential(layer(outputs, inner, inner_kernel), layer(inner, outputs, inner_kernel))

    def forward(self, features: Tensor) -> Tensor:
        features = self.entry(features)
        return features + self.pair(features)


class CnnLarge(nn.Module):
    def __init__(self, input_shape: tuple[int, ...], outputs: int, width: int = 64) -> None:
        super().__init__()
        channels, min_size = input_shape[0], min(input_shape[1:])
        self.stem = nn.Conv2d(channels, 8 * channels, 2)
        # Skip the first pooling layers if the image is too small for them.
        self.groups = nn.Sequential(
            Group(8 * channels, width, 3, width, 1, pool=min_size > 16),  # (64, 15, 15)
            Group(width, 4 * width, 3, 4 * width, 3, pool=min_size >= 8),  # (256, 7, 7)
            Group(4 * width, 12 * width, 2, 8 * width, 3, pool=True),  # (768, 3, 3)
        )
        self.head = nn.Linear(12 * width, outputs)
        # Freezing the stem avoids a backward pass at the highest resolution.
        self.stem.requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:  # (3, 32, 32)
        features = self.groups(nn.functional.silu(self.stem(images)))
        # Pool in NHWC order, so that the gradient has the channels_last memory format.
        features_nhwc = features.permute(0, 2, 3, 1)
        return self.head(LOGIT_SCALE * (features_nhwc.amax((1, 2)) + features_nhwc.mean((1, 2))))


def initialise(model: CnnLarge, images: Tensor) -> None:
    """Initialize the stem to whiten 2 x 2 patches, and the other convolutions to the identity."""
    whiten_patches(model.stem, images)
    for convolution in model.groups.modules():
        if isinstance(convolution, nn.Conv2d):
            nn.init.dirac_(convolution.weight[: convolution.in_channels])


TUNED = Recipe(
    batch_size=500,
    min_steps=16,
    optimizer="muon",
    lr=0.01,
    muon_lr=0.13,
    momentum=0.6,
    weight_decay=0.01,
    schedule="linear",
    warmup=0.2,
    hold=0.25,
    label_smoothing=0.25,
    flip=True,
    shift=2,
    first_resolution=0.75,
)

CNN_LARGE = ModelEntry(
    name="cnn-large",
    build=CnnLarge,
    description="A wide residual CNN, after the CIFAR-100 speedrun",
    recipes={"tuned": TUNED},
    images_only=True,
    initialise=initialise,
)
