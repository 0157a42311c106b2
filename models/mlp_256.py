"""The MLP of Dive into Deep Learning, with one hidden layer. 88-90% is expected on Fashion-MNIST.

python -m bench run --models mlp-256 --dataset fashion-mnist
"""

import itertools
import math

from torch import nn

import bench
from bench import ModelEntry, Recipe


def build(
    input_shape: tuple[int, ...], outputs: int, width: int = 256, depth: int = 1, activation: str = "relu"
) -> nn.Module:
    layers: list[nn.Module] = [nn.Flatten()]
    for in_features, out_features in itertools.pairwise([math.prod(input_shape), *[width] * depth]):
        layers += [nn.Linear(in_features, out_features), bench.activation(activation)]
    return nn.Sequential(*layers, nn.Linear(width, outputs))


MLP_256 = ModelEntry(
    name="mlp-256",
    build=build,
    description="One hidden layer of 256 units",
    recipes={
        "plain": Recipe(batch_size=256, optimizer="sgd", lr=0.1, inputs="unit", init="normal"),
        "tuned": Recipe(
            batch_size=256,
            min_steps=32,
            optimizer="adamw",
            lr=4e-3,
            weight_decay=0.1,
            schedule="linear",
            label_smoothing=0.1,
            flip=True,
        ),
    },
)
