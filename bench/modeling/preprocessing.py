"""Preprocessors that convert stored samples to model inputs: fitting them, and merging them into the first layer."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.config.recipe import Recipe
from bench.config.specs import is_image_shape
from bench.errors import UnsupportedError
from bench.modeling.adapters import PROBE_BATCH_SIZE
from bench.modeling.probing import GuardedWeight
from bench.modeling.reparameterization import DetailTransform, WhiteningTransform, count_detail_epochs
from bench.modeling.state import use_probe_mode
from bench.registry.entries import ModelEntry
from bench.storage.checkpoints import PixelScaling

_MAX_STATISTICS_SAMPLES = 2000


class Preprocessor(nn.Module):
    """Converts stored batches to model inputs. This base class returns tabular features unchanged."""

    channels_last = False
    size = 0  # The side length that images are resized to; 0 disables resizing.
    is_partial = False  # True if some inputs and their weights are excluded from the current epoch.

    def begin_epoch(self, epoch: int) -> None:
        pass

    def forward(self, batch: Tensor, resolution: float = 1.0) -> Tensor:
        return batch


class ImageNormalizer(Preprocessor):
    """Converts NHWC pixels in [0, 255] to normalized NCHW floats."""

    scale: Tensor
    offset: Tensor

    def __init__(self, scaling: PixelScaling) -> None:
        super().__init__()
        self.scaling = scaling
        self.size = scaling.size
        std = torch.tensor(scaling.deviation)
        self.register_buffer("scale", 1 / (255 * std))
        self.register_buffer("offset", -torch.tensor(scaling.mean) / std)

    @classmethod
    def create_unit_scaler(cls, channels: int, size: int = 0) -> Self:
        """Return a normalizer that only divides by 255."""
        return cls(PixelScaling([0.0] * channels, [1.0] * channels, size))

    def forward(self, batch: Tensor, resolution: float = 1.0) -> Tensor:
        # Merge the width and channel dimensions: the kernel does not vectorize with an inner dimension of 3.
        width = batch.shape[2]
        rows = torch.addcmul(self.offset.repeat(width), batch.flatten(2).float(), self.scale.repeat(width))
        images = rows.view(batch.shape).permute(0, 3, 1, 2)
        # With one channel, `contiguous()` would keep strides that are also valid as channels-last.
        if not self.channels_last:
            images = images.clone(memory_format=torch.contiguous_format)
        size = [scale_side_length(self.size or side, resolution) for side in images.shape[2:]]
        if size != list(images.shape[2:]):
            images = functional.interpolate(images, size, mode="bilinear")
        return images


def scale_side_length(side_length: int, resolution: float) -> int:
    """Return `side_length` scaled by `resolution`. Lengths of 16 pixels or less are not reduced.

    The result is rounded to a multiple of 8, so that it can be halved three times without a remainder.
    """
    if resolution == 1 or side_length <= 16:
        return side_length
    rounded = 8 * round(side_length * resolution / 8)
    return min(max(rounded, 16), side_length)


class WhiteningPreprocessor(Preprocessor):
    """Applies whitening inside the input layer, so that it works with any `forward` method.

    The model only flattens the pixels before that layer, so they are reshaped to NCHW without being permuted. The layer
    has one weight for the leading components and one zero-initialized weight for the detail components.
    """

    def __init__(self, sample: Tensor, recipe: Recipe, layer: nn.Linear) -> None:
        super().__init__()
        self.stored_shape = sample.shape[1:]
        self.whiten = WhiteningTransform(sample, recipe, centered=layer.bias is not None)
        leading_count = self.whiten.matrix.shape[1]
        self.detail_count = layer.in_features - leading_count if recipe.detail_fraction else 0
        self.detail = DetailTransform(sample, self.whiten) if self.detail_count else None
        self.first_detail_epoch = recipe.epochs - count_detail_epochs(recipe)
        vars(self)["layer"] = layer  # Store `layer` without registering it as a submodule.
        if recipe.detail_fraction:  # Reuse the first `leading_count` columns to preserve the layer's initialization.
            columns = layer.weight.detach()[:, :leading_count]
            layer.weight = nn.Parameter(columns * math.sqrt(layer.in_features / leading_count))
        else:
            reduced_layer = nn.Linear(leading_count, layer.out_features, layer.bias is not None)
            layer.weight, layer.bias = reduced_layer.weight, reduced_layer.bias
        vars(layer)["forward"] = self._apply_layer

    def guard_weight(self) -> None:
        """Make any use of the layer's weight outside its forward pass raise. Call this after initialization."""
        layer = vars(self)["layer"]
        layer.leading = layer.weight
        del layer.weight
        layer.weight = GuardedWeight(layer.leading, (layer.out_features, layer.in_features))
        if self.detail:
            layer.detail = nn.Parameter(torch.zeros(layer.out_features, self.detail_count))

    def begin_epoch(self, epoch: int) -> None:
        self.is_partial = bool(self.detail) and epoch < self.first_detail_epoch

    def forward(self, batch: Tensor, resolution: float = 1.0) -> Tensor:
        height, width, channels = self.stored_shape
        return batch.float().reshape(-1, channels, height, width)

    def _apply_layer(self, input: Tensor) -> Tensor:
        layer = vars(self)["layer"]
        pixels = input.reshape(-1, *self.stored_shape)
        outputs = functional.linear(self.whiten(pixels), getattr(layer, "leading", layer.weight), layer.bias)
        if self.detail and hasattr(layer, "detail") and not self.is_partial:
            outputs = torch.addmm(outputs, self.detail(pixels), layer.detail.T)
        return outputs

    def detach_layer(self) -> tuple[Callable[[Tensor], Tensor], Tensor]:
        """Remove the layer's weight. Return the projection from pixels to its inputs, and the removed weight."""
        layer = vars(self)["layer"]
        projections = [self.whiten, self.detail] if self.detail else [self.whiten]
        weight = torch.cat([layer._parameters.pop(name) for name in ("leading", "detail")[: len(projections)]], 1)
        del layer.forward, layer.weight
        return lambda pixels: torch.cat([project_fn(pixels) for project_fn in projections], 1), weight


def fit_preprocessor(entry: ModelEntry, input_layer: nn.Linear | None, recipe: Recipe, sample: Tensor) -> Preprocessor:
    """Fit a Preprocessor on `sample`, a batch of training inputs. Whitening reparametrizes `input_layer`."""
    if sample.ndim != 4:
        return Preprocessor()
    channels = sample.shape[-1]
    if pretrained_stats := entry.pretrained_inputs:
        mean = _match_channel_count(pretrained_stats.mean, channels)
        return ImageNormalizer(PixelScaling(mean, _match_channel_count(pretrained_stats.std, channels), recipe.resize))
    if recipe.inputs == "unit":
        return ImageNormalizer.create_unit_scaler(channels, recipe.resize)
    if recipe.inputs == "standardise":
        channel_values = sample[:_MAX_STATISTICS_SAMPLES].permute(3, 0, 1, 2).flatten(1) / 255
        channel_std, channel_mean = torch.std_mean(channel_values, 1)
        return ImageNormalizer(PixelScaling(channel_mean.tolist(), channel_std.clamp(min=1e-3).tolist(), recipe.resize))
    if input_layer is None:
        if recipe.resize:
            raise UnsupportedError(f"inputs=whiten requires resize=0; got resize={recipe.resize}")
        raise UnsupportedError(
            "inputs=whiten requires an unmodified nn.Linear as the only consumer of the flattened image; "
            f"{entry.name} has no such layer with in_features={math.prod(sample.shape[1:])}"
        )
    return WhiteningPreprocessor(sample, recipe, input_layer)


def _match_channel_count(channel_values: tuple[float, ...], channels: int) -> list[float]:
    return list(channel_values) if len(channel_values) == channels else [float(np.mean(channel_values))] * channels


def merge_preprocessor(preprocessor: Preprocessor, layer: nn.Linear, input_shape: tuple[int, ...]) -> Preprocessor:
    """Merge `preprocessor` into the input `layer`, which then takes pixels divided by 255.

    Returns the preprocessor for the steps that were not merged.
    """
    channels = input_shape[0]
    project_fn: Callable[[Tensor], Tensor]
    if isinstance(preprocessor, WhiteningPreprocessor):
        project_fn, weight = preprocessor.detach_layer()
        remaining_preprocessor = ImageNormalizer(
            PixelScaling([preprocessor.whiten.gray_level] * channels, [1.0] * channels)
        )
    elif layer.bias is None:
        return preprocessor
    else:
        project_fn, weight, remaining_preprocessor = (
            preprocessor,
            layer.weight,
            ImageNormalizer.create_unit_scaler(channels),
        )
    merged_weight, offset = merge_affine_map(project_fn, weight.detach(), input_shape)
    layer.weight = nn.Parameter(merged_weight)
    if layer.bias is not None:
        layer.bias.data += offset
    return remaining_preprocessor.to(merged_weight.device)


def merge_affine_map(
    project_fn: Callable[[Tensor], Tensor], weight: Tensor, input_shape: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Return the weight and bias equivalent to `project_fn` followed by `weight`.

    They apply to flattened CHW pixels in [0, 1].
    """
    # Each row of the merged weight is the gradient of one output, and the bias is the output for a zero input.
    pixels = torch.zeros(len(weight), *input_shape, device=weight.device, requires_grad=True)
    outputs = (project_fn(pixels.permute(0, 2, 3, 1) * 255).flatten(1) * weight).sum(1)
    return torch.autograd.grad(outputs.sum(), pixels)[0].flatten(1).contiguous(), outputs.detach()


def find_input_layer(
    model: nn.Module, standard_layers: Sequence[nn.Linear], input_shape: tuple[int, ...]
) -> nn.Linear | None:
    """Return the layer in `standard_layers` that is the only consumer of the flattened image, or None."""
    for layer in standard_layers:
        is_candidate = is_image_shape(input_shape) and layer.in_features == math.prod(input_shape)
        if is_candidate and all(
            _is_only_input_consumer(model, layer, input_shape, training) for training in (False, True)
        ):
            return layer
    return None


def _is_only_input_consumer(model: nn.Module, layer: nn.Linear, input_shape: tuple[int, ...], training: bool) -> bool:
    calls: list[tuple[tuple[Tensor, ...], Tensor]] = []
    with use_probe_mode(model, training), ExitStack() as exit_stack:
        images = 10 * torch.randn(PROBE_BATCH_SIZE, *input_shape)  # A std of 10 exposes clipping of the inputs.
        with layer.register_forward_hook(lambda _, inputs, outputs: calls.append((inputs, outputs.clone()))):
            model(images.clone())
        # The hook does not receive keyword arguments.
        layer_inputs = [tensor for inputs, _ in calls for tensor in inputs]
        if len(calls) != 1 or not (layer_inputs and torch.equal(layer_inputs[0], images.flatten(1))):
            return False
        # Replay the layer's recorded outputs, so that a NaN input can reach an output or buffer only through another
        # path.
        exit_stack.enter_context(layer.register_forward_hook(lambda *_: calls[0][1]))
        try:
            outputs = model(torch.full_like(images, torch.nan))
        except Exception:  # Another operation depends on the input values.
            return False
        return not any(tensor.isnan().any() for tensor in [outputs, *model.buffers()])
