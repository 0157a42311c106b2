"""Applying an execution mode to a model: device placement, memory format and verified torch.compile."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from bench.config.modes import Mode
from bench.device import uses_fast_kernels
from bench.errors import OptimizedModeError, UnsupportedError
from bench.modeling import winograd
from bench.modeling.layers import use_fast_dropout
from bench.modeling.preprocessing import ImageNormalizer, Preprocessor
from bench.modeling.probing import ForwardFn, find_incompatibility

_HINTS_BY_ERROR_PATTERN = {
    r"C\+\+ compiler|Compiler: .+ is not found": "install a C++ compiler (g++, clang or MSVC), and add it to PATH",
    "Failed to find C compiler": "install a C compiler (gcc or clang)",
    r"Python\.h": "install Python's headers (python3-dev)",
    "working triton": "install Triton",
    "too old to be supported by the triton": "use a GPU that Triton supports",
}

# Functions whose results depend on a tensor's strides, but that do not raise for any layout.
_LAYOUT_FUNCTIONS = {
    *("stride", "is_contiguous", "dim_order", "as_strided", "as_strided_", "resize_", "resize_as_"),
    *("data_ptr", "storage", "untyped_storage", "numpy"),
}


@dataclass
class CompilationStats:
    cache: str = "cold"
    graph_breaks: int = 0
    seconds: float = 0.0  # The compilation time. The caller of `verify_compilation` measures and sets it.


def make_forward_fn(model: nn.Module, mode: Mode) -> Callable[[Tensor], Tensor]:
    """Return the forward function of `model` for `mode`."""
    if mode.winograd:
        return winograd.with_winograd(model)
    if not mode.compiler:
        return model
    # Dynamo would silently fall back to eager execution after reaching its recompile limit.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 4096
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    compiled = torch.compile(model, dynamic=False, mode=mode.compiler)
    if not mode.compiler_uses_cuda_graphs:
        return compiled

    def forward(inputs: Tensor) -> Tensor:
        # The outputs of the previous call are no longer needed, so their memory can be reused.
        torch.compiler.cudagraph_mark_step_begin()
        return compiled(inputs)

    return forward


@contextmanager
def verify_compilation(mode: Mode) -> Iterator[CompilationStats]:
    """Raise UnsupportedError unless a graph is compiled inside this context.

    The context must enclose the first calls of the compiled function, including the backward pass.
    """
    from torch._dynamo.utils import counters

    counters.clear()
    stats = CompilationStats()
    try:
        yield stats
    except Exception as error:
        for pattern, hint in _HINTS_BY_ERROR_PATTERN.items():
            if match := re.search(pattern, str(error)):
                raise UnsupportedError(
                    f"mode `{mode.name}` requires torch.compile, which failed with {match[0]!r}: {hint}"
                ) from error
        raise
    graph_count = counters["stats"]["unique_graphs"]
    inductor_counters = counters["inductor"]
    if not graph_count:
        raise UnsupportedError(
            f"torch.compile compiled nothing (0 graphs; expected at least 1), so mode `{mode.name}` would run eagerly; "
            f"TORCHDYNAMO_DISABLE must not be 1, and is {os.environ.get('TORCHDYNAMO_DISABLE', 'unset')}"
        )
    if mode.needs_cuda and inductor_counters["cudagraph_skips"] >= graph_count:
        raise UnsupportedError(
            f"torch.compile uses no CUDA graph for this model (cudagraph_skips={inductor_counters['cudagraph_skips']}; "
            f"expected less than the graph count, {graph_count}), so mode `{mode.name}` would equal `compile`"
        )
    stats.cache = (
        "warm" if inductor_counters["fxgraph_cache_hit"] and not inductor_counters["fxgraph_cache_miss"] else "cold"
    )
    stats.graph_breaks = max(counters["graph_break"].total(), graph_count - 1)


def move_to_device(
    model: nn.Module,
    preprocessor: Preprocessor,
    input_shape: tuple[int, ...],
    mode: Mode,
    device: torch.device,
    check_training: bool = True,
) -> list[str]:
    """Move `model` and `preprocessor` from the CPU to `device`, and return notes on the optimizations."""
    notes = []
    if device.type == "cpu" and not (mode.is_reference or mode.compiler) and use_fast_dropout(model):
        notes.append("nn.Dropout ran as bench.Dropout, which generates masks faster on a CPU.")
    if isinstance(preprocessor, ImageNormalizer) and uses_fast_kernels(mode, device):
        if reason := find_incompatibility(model, input_shape, partial(_try_channels_last, model), check_training):
            notes.append(f"Ran in contiguous memory format: the model does not support channels-last ({reason}).")
        else:
            _convert_to_channels_last(model)
            preprocessor.channels_last = True
    if device.type == "cpu" and mode.amp:
        _patch_redundant_strides(model)
    model.to(device)
    preprocessor.to(device)
    return notes


def _list_4d_tensors(model: nn.Module) -> list[Tensor]:
    return [tensor for tensor in [*model.parameters(), *model.buffers()] if tensor.ndim == 4 and not tensor.is_sparse]


def _convert_to_channels_last(model: nn.Module) -> None:
    for tensor in _list_4d_tensors(model):
        tensor.data = tensor.data.to(memory_format=torch.channels_last)


@contextmanager
def _try_channels_last(model: nn.Module) -> Iterator[ForwardFn]:
    def forward(inputs: Tensor) -> Tensor:
        inputs = inputs.to(memory_format=torch.channels_last)
        with _LayoutGuard():
            return model(inputs)

    originals = [(tensor, tensor.data) for tensor in _list_4d_tensors(model)]
    try:
        _convert_to_channels_last(model)
        yield forward
    finally:
        for tensor, data in originals:
            tensor.data = data


class _LayoutGuard(TorchFunctionMode):
    """A mode that raises if the model reads the memory layout of a non-contiguous tensor."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in _LAYOUT_FUNCTIONS and args and isinstance(args[0], Tensor) and not args[0].is_contiguous():
            raise OptimizedModeError(
                f"it calls `{name}`, whose result depends on the memory layout, "
                f"on a non-contiguous tensor with {args[0].ndim} dimensions"
            )
        return func(*args, **kwargs or {})


def _patch_redundant_strides(model: nn.Module) -> None:
    """Patch strided convolutions to use stride 1 along an axis of size 1.

    The stride does not affect the result there, but it makes oneDNN compute an invalid bfloat16 weight gradient.
    """
    for layer in [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]:
        is_strided = max(layer.stride) > 1 and layer.padding_mode == "zeros"
        if is_strided and type(layer)._conv_forward is nn.Conv2d._conv_forward:
            vars(layer)["_conv_forward"] = partial(_convolve_without_redundant_strides, layer)


def _convolve_without_redundant_strides(layer: nn.Conv2d, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # Of the string paddings, only "valid" supports a stride above 1.
    padding = (0, 0) if isinstance(layer.padding, str) else layer.padding
    axes = zip(input.shape[-2:], padding, layer.kernel_size, layer.stride, strict=True)
    strides = [1 if size == 1 and 2 * pad < kernel else stride for size, pad, kernel, stride in axes]
    return functional.conv2d(input, weight, bias, strides, padding, layer.dilation, layer.groups)
