"""Models with a weight constraint. `is_satisfied` checks that the constraint still holds."""

import math

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune


class ConstrainedMlp(nn.Module):
    """Base class. Each subclass constrains the submodule named by `target`."""

    def __init__(self, input_shape, outputs, target="hidden"):
        super().__init__()
        self.first = nn.Linear(math.prod(input_shape), 1024)
        self.hidden = nn.Linear(1024, 32)
        self.head = nn.Linear(32, outputs)
        self.target = target
        self.apply_constraint(self.get_submodule(target))

    def apply_constraint(self, layer):
        pass

    def forward(self, inputs):
        return self.head(self.hidden(self.first(inputs.flatten(1)).relu()).relu())

    @property
    def constrained_weight(self):
        return self.get_submodule(self.target).weight


class GradientMask(ConstrainedMlp):
    def apply_constraint(self, layer):
        self.register_buffer("mask", (torch.rand(layer.weight.shape) < 0.1).float())
        layer.weight.data *= self.mask
        layer.weight.register_hook(lambda gradient: gradient * self.mask)

    def is_satisfied(self):
        return not self.constrained_weight[self.mask == 0].any()


class ForwardMask(GradientMask):
    def apply_constraint(self, layer):
        self.register_buffer("mask", (torch.rand(layer.weight.shape) < 0.1).float())
        layer.weight.data *= self.mask
        layer.forward = lambda inputs: functional.linear(inputs, layer.weight * self.mask, layer.bias)


class Clamped(ConstrainedMlp):
    def forward(self, inputs):
        if self.training:
            self.constrained_weight.data.clamp_(min=0)
        return super().forward(inputs)

    def is_satisfied(self):
        return self.constrained_weight.min() > -0.01


class ClampedLater(Clamped):
    """Clamps only after five training calls, so that model inspection cannot detect the constraint."""

    call_count = 0

    def forward(self, inputs):
        self.call_count += self.training
        return super().forward(inputs) if self.call_count > 5 else ConstrainedMlp.forward(self, inputs)


class Pruned(ConstrainedMlp):
    def apply_constraint(self, layer):
        prune.l1_unstructured(layer, "weight", 0.5)

    def is_satisfied(self):
        self(torch.zeros(1, self.first.in_features))  # The pruning hook recomputes the weight.
        return (self.constrained_weight == 0).float().mean() == 0.5


class SpectralNorm(ConstrainedMlp):
    def apply_constraint(self, layer):
        parametrizations.spectral_norm(layer)

    def is_satisfied(self):
        return torch.linalg.matrix_norm(self.constrained_weight, 2) < 1.2


class MaskedCnn(nn.Module):
    """Has masked filters. The default CNN recipe would initialize them to identity and orthogonalize updates."""

    def __init__(self, outputs):
        super().__init__()
        self.convolutions = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32))
        self.head = nn.Linear(32 * 16, outputs)
        self.register_buffer("mask", 1 - torch.eye(3))
        for layer in self.convolutions[::2]:
            layer.weight.data *= self.mask
            layer.weight.register_hook(lambda gradient: gradient * self.mask)

    def forward(self, images):
        return self.head(self.convolutions(images).flatten(1))

    def is_satisfied(self):
        return not any((layer.weight * (1 - self.mask)).any() for layer in self.convolutions[::2])
