"""Softmax or linear regression: the baseline for all other models. Expect about 85% accuracy on Fashion-MNIST.

python -m bench run --models linear --dataset fashion-mnist
"""

import math

from torch import nn

from bench import ModelEntry, Recipe


def build(input_shape: tuple[int, ...], outputs: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(input_shape), outputs))


LINEAR = ModelEntry(
    name="linear",
    build=build,
    description="One linear layer",
    recipes={
        "plain": Recipe(batch_size=256, optimizer="sgd", lr=0.1, inputs="unit", init="normal"),
        "tuned": Recipe(
            batch_size=128,
            min_steps=32,
            optimizer="adamw",
            lr=3e-3,
            weight_decay=0.01,
            schedule="linear",
            flip=True,
            init="normal",
        ),
    },
)
