"""The reference MLP: 3,722,852 parameters on CIFAR-100, where it should score 30-40%.

python -m bench run --models mlp
"""

import math

from torch import nn

from bench import MLP_RECIPES, Dropout, ModelEntry


def build(input_shape: tuple[int, ...], outputs: int, width: int = 1024, dropout: float = 0.3) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),  # (3, 32, 32) -> 3072, channel by channel
        nn.Linear(math.prod(input_shape), width),
        nn.ReLU(),
        Dropout(dropout),
        nn.Linear(width, width // 2),
        nn.ReLU(),
        Dropout(dropout),
        nn.Linear(width // 2, outputs),
    )


MLP = ModelEntry(
    name="mlp",
    build=build,
    description="The reference MLP: 1024 and 512 hidden units, with dropout",
    recipes=MLP_RECIPES,  # The defaults for every MLP on images.
    bands={"cifar100": (0.30, 0.40)},
)
