"""Winograd convolution (Lavin and Gray, 2016), with an entire small feature map as a single tile.

The feature map and the filter are transformed to a few interpolation points. The convolution is then one matrix product
per point, which needs 2 to 5 times fewer multiplications. oneDNN has no such kernel for AVX2.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._prims_common import suggest_memory_format
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from bench.config.specs import is_image_shape
from bench.modeling.probing import find_incompatibility

# The finite Toom-Cook interpolation points; the point at infinity is implicit. The rounding error grows with the number
# of points used, to about 1e-4 of the output norm with all 9.
_INTERPOLATION_POINTS = (0, 1, -1, -1 / 2, 2, 1 / 2, -2, -1 / 4, 4)
# With fewer than `_MIN_CHANNELS` input or output channels, or fewer than `_MIN_BATCH_SIZE` samples, the transforms cost
# more time than the omitted multiplications.
_MIN_CHANNELS = 32
_MIN_BATCH_SIZE = 32

_ELIGIBLE_LAYER_DESCRIPTION = (
    f"a float32 conv2d with at least {_MIN_CHANNELS} input and output channels, a kernel larger than 1 x 1, and "
    "stride, dilation and groups of 1, on a feature map of at most 8 x 8 (10 x 10 including padding)"
)


class WinogradTransforms(NamedTuple):
    """Transform matrices, each with one row per interpolation point and one column per pixel or filter tap."""

    inputs: Tensor
    filters: Tensor
    outputs: Tensor


def with_winograd(model: nn.Module) -> Callable[[Tensor], Tensor]:
    """Wrap a model's forward pass so that each eligible convolution uses the Winograd algorithm.

    Args:
        model: The model, which is not modified. Its other convolutions run as usual.

    Returns:
        A function that takes a batch of inputs and returns the outputs of `model`.
    """

    def forward(inputs: Tensor) -> Tensor:
        with _WinogradMode():
            return model(inputs)

    return forward


def find_unsupported_reason(
    model: nn.Module, input_shape: tuple[int, ...], batch_size: int, check_training: bool = True
) -> str | None:
    """Return why `model`, which must be on the CPU, cannot use Winograd convolution, or None if it can."""
    if batch_size < _MIN_BATCH_SIZE:
        return (
            f"Winograd convolution requires a batch size of at least {_MIN_BATCH_SIZE}; got {batch_size}. "
            f"It also requires {_ELIGIBLE_LAYER_DESCRIPTION}"
        )
    if not is_image_shape(input_shape):
        return f"Winograd convolution requires inputs of shape (channels, height, width); got {input_shape}"
    winograd_mode = _WinogradMode(min_batch_size=1)

    def forward(inputs: Tensor) -> Tensor:
        with winograd_mode:
            return model(inputs)

    if reason := find_incompatibility(model, input_shape, lambda: nullcontext(forward), check_training):
        return f"the model does not run with Winograd convolution ({reason})"
    if winograd_mode.call_count:
        return None
    return f"Winograd convolution requires {_ELIGIBLE_LAYER_DESCRIPTION}; got none for inputs of shape {input_shape}"


class _WinogradMode(TorchFunctionMode):
    """A mode that replaces each eligible `conv2d` call with Winograd convolution, without modifying the model."""

    def __init__(self, min_batch_size: int = _MIN_BATCH_SIZE) -> None:
        self.min_batch_size = min_batch_size
        self.call_count = 0  # The number of calls that used Winograd convolution.

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        outputs = self._convolve_if_eligible(*args, **kwargs) if func is torch.conv2d else None
        return func(*args, **kwargs) if outputs is None else outputs

    def _convolve_if_eligible(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: int | Sequence[int] = 1,
        padding: str | int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
    ) -> Tensor | None:
        """Return the convolution, or None if the call is not eligible. The parameters are those of `conv2d`."""
        is_dense = groups == 1 and _to_pair(stride) == _to_pair(dilation) == (1, 1)
        is_float32 = input.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled(input.device.type)
        if not (is_dense and is_float32 and input.ndim == 4) or _is_checkpointing_or_functorch_active():
            return None
        if len(input) < self.min_batch_size or min(weight.shape[:2]) < _MIN_CHANNELS:
            return None
        kernel = weight.shape[2:]
        # With an even kernel size, padding="same" is asymmetric, which `_ConvAxis` cannot represent.
        if padding == "same" and not all(kernel_size % 2 for kernel_size in kernel):
            return None
        if isinstance(padding, str):
            padding = [kernel_size // 2 if padding == "same" else 0 for kernel_size in kernel]
        axes = tuple(map(_ConvAxis, input.shape[2:], kernel, _to_pair(padding)))
        if not all(axis.is_supported for axis in axes):
            return None
        # Return outputs and gradients with the same strides as PyTorch's convolution.
        is_channels_last = torch.channels_last in (suggest_memory_format(input), suggest_memory_format(weight))
        if max(kernel) == 1:
            return (
                _apply_pointwise_conv(input, weight, bias) if is_channels_last and not any(_to_pair(padding)) else None
            )
        self.call_count += 1
        output_size = [axis.output_size for axis in axes]
        return _WinogradConvFunction.apply(
            input, weight, bias, _build_2d_transforms(axes, input.device), output_size, is_channels_last
        )


def _is_checkpointing_or_functorch_active() -> bool:
    """Return whether activation checkpointing or a functorch transform is active.

    Checkpointing recomputes the call in the backward pass with PyTorch's kernel, and vmap also requires that kernel.
    """
    is_recomputed = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    return is_recomputed or torch._C._are_functorch_transforms_active()


def _apply_pointwise_conv(feature_maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply a 1x1 convolution as one matrix product, which is faster than oneDNN on a small feature map."""
    return functional.linear(feature_maps.permute(0, 2, 3, 1), weight.flatten(1), bias).permute(0, 3, 1, 2)


def _to_pair(value: int | Sequence[int]) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


class _ConvAxis(NamedTuple):
    input_size: int
    kernel_size: int
    padding: int

    @property
    def padded_size(self) -> int:
        return self.input_size + 2 * self.padding

    @property
    def output_size(self) -> int:
        return self.padded_size - self.kernel_size + 1

    @property
    def is_supported(self) -> bool:
        return self.kernel_size <= self.padded_size <= len(_INTERPOLATION_POINTS) + 1


# The input, filter and output transforms for an axis of 1 or 2 pixels with kernel size 3 and padding 1. They omit the
# products with padding, so they need only 1 and 3 points. The 2-pixel transforms are Karatsuba's algorithm.
_SHORT_AXIS_TRANSFORMS = {
    _ConvAxis(1, 3, 1): ([[1]], [[0, 1, 0]], [[1]]),
    _ConvAxis(2, 3, 1): ([[1, 1], [0, 1], [1, 0]], [[0, 1, 0], [0, -1, 1], [1, -1, 0]], [[1, 1], [1, 0], [0, 1]]),
}


@functools.cache
def _build_2d_transforms(axes: tuple[_ConvAxis, ...], device: torch.device) -> WinogradTransforms:
    vertical, horizontal = map(_build_axis_transforms, axes)
    with torch.inference_mode(False):  # The cached tensors may be used in training later.
        return WinogradTransforms(
            *(torch.kron(a, b).to(device, torch.float32) for a, b in zip(vertical, horizontal, strict=True))
        )


def _build_axis_transforms(axis: _ConvAxis) -> list[Tensor]:
    """Return the input, filter and output transforms for `axis`, from transposed Toom-Cook multiplication."""
    if axis in _SHORT_AXIS_TRANSFORMS:
        return [torch.tensor(rows, dtype=torch.float64, device="cpu") for rows in _SHORT_AXIS_TRANSFORMS[axis]]

    def build_vandermonde_matrix(term_count: int) -> Tensor:
        rows = [
            [point**power for power in range(term_count)] for point in _INTERPOLATION_POINTS[: axis.padded_size - 1]
        ]
        at_infinity = [0] * (term_count - 1) + [1]
        return torch.tensor([*rows, at_infinity], dtype=torch.float64, device="cpu")

    interpolation = build_vandermonde_matrix(axis.padded_size).inverse().T
    without_padding = interpolation.narrow(1, axis.padding, axis.input_size).contiguous()
    return [without_padding, build_vandermonde_matrix(axis.kernel_size), build_vandermonde_matrix(axis.output_size)]


class _WinogradConvFunction(torch.autograd.Function):
    """Winograd convolution with a custom backward pass, which avoids the layout copies that autograd would make."""

    @staticmethod
    def forward(
        ctx: Any,
        feature_maps: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        transforms: WinogradTransforms,
        output_size: list[int],
        is_channels_last: bool,
    ) -> Tensor:
        inputs = _transform_to_points(feature_maps, transforms.inputs)  # (point, sample, input channel)
        filters = _transform_to_points(weight, transforms.filters)  # (point, output channel, input channel)
        ctx.save_for_backward(inputs, filters)
        ctx.transforms = transforms
        ctx.sizes = feature_maps.shape[2:], weight.shape[2:]
        ctx.is_channels_last = is_channels_last
        outputs = _transform_from_points(inputs @ filters.mT, transforms.outputs, output_size, is_channels_last)
        return outputs if bias is None else outputs.add_(bias[:, None, None])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, filters = ctx.saved_tensors
        map_size, kernel = ctx.sizes
        needs_input_grad, needs_weight_grad, needs_bias_grad = ctx.needs_input_grad[:3]
        outputs = _transform_to_points(grad_output, ctx.transforms.outputs)  # (point, sample, output channel)
        transform_back = functools.partial(_transform_from_points, is_channels_last=ctx.is_channels_last)
        return (
            transform_back(outputs @ filters, ctx.transforms.inputs, map_size) if needs_input_grad else None,
            transform_back(outputs.mT @ inputs, ctx.transforms.filters, kernel) if needs_weight_grad else None,
            grad_output.sum((0, 2, 3)) if needs_bias_grad else None,
            None,
            None,
            None,
        )


def _transform_to_points(feature_maps: Tensor, transform: Tensor) -> Tensor:
    return torch.bmm(transform.expand(len(feature_maps), -1, -1), _flatten_spatial_dims(feature_maps)).transpose(0, 1)


def _transform_from_points(
    points: Tensor, transform: Tensor, output_size: Sequence[int], is_channels_last: bool
) -> Tensor:
    _, batch_size, channels = points.shape
    feature_maps = torch.empty(
        (batch_size, channels, *output_size), device=points.device, memory_format=torch.channels_last
    )
    torch.bmm(transform.T.expand(batch_size, -1, -1), points.transpose(0, 1), out=_flatten_spatial_dims(feature_maps))
    return feature_maps if is_channels_last else feature_maps.clone(memory_format=torch.contiguous_format)


def _flatten_spatial_dims(feature_maps: Tensor) -> Tensor:
    """Reshape NCHW to (batch, pixels, channels). The result is a view for a channels-last tensor."""
    return feature_maps.permute(0, 2, 3, 1).flatten(1, 2)
