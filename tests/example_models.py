"""Example models with coding patterns and mistakes that are common in user code."""

import math
import types
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import prune

import bench

Shape = tuple[int, ...]


def build_mlp_copy(input_shape: Shape, outputs: int) -> nn.Module:
    """Build a model with the same layers as the reference MLP."""
    return nn.Sequential(
        nn.Flatten(),
        *(nn.Linear(math.prod(input_shape), 1024), nn.ReLU(), nn.Dropout(0.3)),
        *(nn.Linear(1024, 512), nn.ReLU(), nn.Dropout(0.3)),
        nn.Linear(512, outputs),
    )


class SmallResNet(nn.Module):
    def __init__(self, num_classes: int = 10, width: int = 16) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU())
        self.blocks = nn.Sequential(
            ResidualBlock(width, width, 1), ResidualBlock(width, 2 * width, 2), ResidualBlock(2 * width, 4 * width, 2)
        )
        self.head = nn.Linear(4 * width, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.blocks(self.stem(images)).mean((2, 3)))


class ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False), nn.BatchNorm2d(out_channels), nn.ReLU()),
            *(nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False), nn.BatchNorm2d(out_channels)),
        )
        projection = nn.Sequential(
            nn.Conv2d(in_channels, out_channels, 1, stride, bias=False), nn.BatchNorm2d(out_channels)
        )
        self.skip = projection if stride > 1 else nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        return (self.body(features) + self.skip(features)).relu()


class Lstm(nn.Module):
    def __init__(self, input_shape: Shape, outputs: int) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(input_shape[2], 64, batch_first=True), nn.Linear(64, outputs)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.lstm(images.flatten(1, 2))[0][:, -1])


def build_depthwise_cnn(input_shape: Shape, outputs: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(input_shape[0], 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, 64, 3, padding=1, groups=64)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, outputs)),
    )


def build_softmax_mlp(input_shape: Shape, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(math.prod(input_shape), 256), nn.ReLU(), nn.Linear(256, outputs), nn.Softmax(1)
    )


class TwoLayers(nn.Module):
    """A valid two-layer MLP. Each subclass adds one unusual pattern or mistake."""

    def __init__(self, input_shape: Shape, outputs: int) -> None:
        super().__init__()
        self.first, self.head = nn.Linear(math.prod(input_shape), 64), nn.Linear(64, outputs)

    def extract_features(self, images: Tensor) -> Tensor:
        return self.first(images.flatten(1)).relu()

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.extract_features(images))


class LayerDrop(TwoLayers):
    def __init__(self, input_shape: Shape, outputs: int) -> None:
        super().__init__(input_shape, outputs)
        self.blocks = nn.ModuleList(nn.Linear(64, 64) for _ in range(12))

    def extract_features(self, images: Tensor) -> Tensor:
        features = super().extract_features(images)
        for block in self.blocks:
            if not self.training or torch.rand(()) < 0.5:
                features = features + 0.1 * block(features.relu())
        return features


class UnregisteredList(TwoLayers):
    def __init__(self, input_shape: Shape, outputs: int) -> None:
        super().__init__(input_shape, outputs)
        self.extra_layers = [nn.Linear(64, 64)]  # Deliberately not an nn.ModuleList, so it is not registered.

    def extract_features(self, images: Tensor) -> Tensor:
        return self.extra_layers[0](super().extract_features(images)).relu()


class AlwaysOnDropout(TwoLayers):
    def extract_features(self, images: Tensor) -> Tensor:
        return functional.dropout(super().extract_features(images), 0.5)  # Also active in eval mode.


class SqueezedFeatures(TwoLayers):
    def extract_features(self, images: Tensor) -> Tensor:
        return super().extract_features(images).squeeze()


class AuxiliaryHead(TwoLayers):
    def forward(self, images: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        logits = super().forward(images)
        return (logits, logits / 2) if self.training else logits


class LearnedQuery(TwoLayers):
    def __init__(self, input_shape: Shape, outputs: int) -> None:
        super().__init__(input_shape, outputs)
        self.query, self.pool = nn.Parameter(torch.randn(1, 1, 64)), nn.MultiheadAttention(64, 4, batch_first=True)

    def extract_features(self, images: Tensor) -> Tensor:
        with torch.no_grad():
            tokens = super().extract_features(images)[:, None]
            return self.pool(self.query.expand(len(tokens), -1, -1), tokens, tokens)[0][:, 0]


class RaisesLater(TwoLayers):
    call_count = 0

    def extract_features(self, images: Tensor) -> Tensor:
        self.call_count += self.training
        if self.call_count > 40:
            raise KeyError("injected")
        return super().extract_features(images)


class MlpClass(nn.Module):
    """The reference MLP as an `nn.Module` subclass in tutorial style."""

    def __init__(self, in_features, num_classes):
        super().__init__()
        self.fc1 = nn.Linear(in_features, 1024)
        self.fc2 = nn.Linear(1024, 512)
        self.fc3 = nn.Linear(512, num_classes)
        self.drop = nn.Dropout(0.3)

    def forward(self, x):
        x = x.view(-1, self.fc1.in_features)
        x = self.drop(functional.relu(self.fc1(x)))
        return self.fc3(self.drop(functional.relu(self.fc2(x))))


class WithoutBias(TwoLayers):
    def __init__(self, input_shape, outputs):
        super().__init__(input_shape, outputs)
        self.first = nn.Linear(math.prod(input_shape), 64, bias=False)


class InputSkipConnection(TwoLayers):
    def forward(self, images):
        return super().forward(images) + 0 * images.mean()


class ClampedInput(TwoLayers):
    def extract_features(self, images):
        return super().extract_features(images.clamp(-3, 3))


class WeightReuse(TwoLayers):
    def extract_features(self, images):
        return super().extract_features(images) + self.first.weight.mean()


class NoisyInTraining(TwoLayers):
    def extract_features(self, images):
        return super().extract_features(images + 0.1 * self.training * torch.randn_like(images))


class CallsByKeyword(TwoLayers):
    def extract_features(self, images):
        return self.first(input=images.flatten(1)).relu()


class Pruned(TwoLayers):
    def __init__(self, input_shape, outputs):
        super().__init__(input_shape, outputs)
        prune.random_unstructured(self.first, "weight", 0.2)  # A forward pre-hook now computes the weight.


class TrainReturnsNone(TwoLayers):
    def train(self, mode=True):
        super().train(mode)


class FixedSize(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3, padding=1)
        self.head = nn.Linear(8 * 8 * 8, 10)

    def forward(self, images):
        return self.head(functional.max_pool2d(self.conv(images), 4).reshape(-1, 8 * 8 * 8))


class UnregisteredDict(TwoLayers):
    def __init__(self, input_shape, outputs):
        super().__init__(input_shape, outputs)
        self.extra_params = {"scale": nn.Parameter(torch.ones(64))}

    def extract_features(self, images):
        return super().extract_features(images) * self.extra_params["scale"]


class NewLayerEachCall(TwoLayers):
    def extract_features(self, images):
        return nn.Linear(64, 64)(super().extract_features(images))


class InputRequiresGrad(TwoLayers):
    def extract_features(self, images):
        return super().extract_features(images.detach().requires_grad_())


class UnsavedProjection(TwoLayers):
    def __init__(self, input_shape, outputs):
        super().__init__(input_shape, outputs)
        self.projection = torch.randn(64, 64)

    def extract_features(self, images):
        return super().extract_features(images) @ self.projection


class UnsavedSchedule(TwoLayers):
    step_count = 0

    def extract_features(self, images):
        self.step_count += self.training
        return super().extract_features(images) * (2 if self.step_count > 20 else 1)


class BatchMixing(TwoLayers):
    def extract_features(self, images):
        return super().extract_features(images).softmax(0)


class SoftmaxInEvaluation(TwoLayers):
    def forward(self, images):
        logits = super().forward(images)
        return logits if self.training else logits.softmax(1)


class FinalSigmoid(TwoLayers):
    def forward(self, images):
        return super().forward(images).sigmoid()


class ReturnsDict(TwoLayers):
    def forward(self, images):
        features = self.extract_features(images)
        return {"features": features, "scores": self.head(features)}


class ReturnsFeaturesFirst(TwoLayers):
    def forward(self, images):
        features = self.extract_features(images)
        return features, self.head(features)


@dataclass
class Outputs:
    scores: Tensor


class ReturnsDataclass(TwoLayers):
    def forward(self, images):
        return Outputs(super().forward(images))


class ReturnsObject(TwoLayers):
    def forward(self, images):
        return types.SimpleNamespace(loss=None, logits=super().forward(images))


class LowLearningRateResNet(SmallResNet):
    """The model of `BAD_RECIPE`, whose learning rate is 1,000 times too low."""


BAD_RECIPE = bench.ModelEntry("bad", LowLearningRateResNet, recipes={"tuned": bench.Recipe(optimizer="sgd", lr=1e-4)})
