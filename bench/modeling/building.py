"""Building a model within the available memory, and counting its parameters."""

import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from bench.config.specs import ModelInstanceSpec
from bench.device import CPU, force_eager, get_free_memory, preserve_rng_state, preserve_torch_settings
from bench.errors import ModelError
from bench.modeling.adapters import (
    PROBE_BATCH_SIZE,
    adapt_outputs,
    load_example_inputs,
    register_example_input_hook,
    register_flatten_hook,
    register_grayscale_to_rgb_hook,
)
from bench.modeling.constructors import NUMERIC_INPUTS_PARAMETER, ArgumentError, call_constructor, read_signature
from bench.modeling.state import CpuRedirect, move_to_cpu
from bench.registry.entries import ModelEntry
from bench.registry.lookup import is_user_model

_TENSOR_FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.full, torch.eye, torch.rand, torch.randn}
# A model whose builder allocates at most `_UNCHECKED_BYTES` is built once, without a meta-device pass.
_UNCHECKED_BYTES = 256 << 20
# Number of weight-sized allocations in a probe: the weights, their gradients, and the backup that is restored.
_WEIGHT_COPY_COUNT = 3
# Time for which construction on the meta device may continue past the byte limit, to report an exact parameter count.
_COUNTING_TIMEOUT_SECONDS = 2


class _AllocationLimitExceeded(BaseException):
    """The tensors created under an `_AllocationLimit` exceed its `limit_bytes`.

    This class derives from BaseException so that `except Exception` in a model builder does not catch it.
    """


class _AllocationLimit(TorchFunctionMode):
    """A mode that raises before the tensors created under it exceed `limit_bytes` in total."""

    def __init__(self, limit_bytes: int, grace_seconds: float = 0) -> None:
        self.limit_bytes = limit_bytes
        self.remaining_bytes = limit_bytes
        self.deadline = time.monotonic() + grace_seconds

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__module__", None) == nn.init.__name__ and getattr(kwargs.get("tensor"), "is_meta", False):
            # Skip initialization, which dominates the construction time of a meta model.
            return kwargs["tensor"]
        if func in _TENSOR_FACTORIES:
            options = {
                name: value for name, value in kwargs.items() if name in ("size", "fill_value", "dtype", "n", "m")
            }
            self.remaining_bytes -= func(*args, **options, device="meta").nbytes
            if self.remaining_bytes < 0 and time.monotonic() >= self.deadline:
                raise _AllocationLimitExceeded(
                    f"its builder allocates at least {(self.limit_bytes - self.remaining_bytes) / 1e9:,.1f} GB, "
                    f"and the limit is {self.limit_bytes / 1e9:,.1f} GB"
                )
        return func(*args, **kwargs)


def build_with_memory_limit(
    model_name: str, build_fn: Callable[[], nn.Module], construct_fn: Callable[[], nn.Module]
) -> nn.Module:
    """Return `build_fn()`, or raise ModelError if the model would exceed the available memory.

    If it allocates more than `_UNCHECKED_BYTES`, the model is first measured on the meta device with `construct_fn`,
    which must only construct it.
    """
    with suppress(_AllocationLimitExceeded), preserve_rng_state(), _AllocationLimit(_UNCHECKED_BYTES):
        return build_fn()
    available_bytes = get_free_memory(CPU)
    hint = f"{available_bytes / 1e9:,.1f} GB of memory are free. Check its arguments, or reduce its size with --set."
    try:
        # The byte limit is 2x the maximum size of the weights, to allow for the constructor's temporary tensors.
        param_count, size_bytes = _measure_on_meta_device(construct_fn, 2 * available_bytes // _WEIGHT_COPY_COUNT)
        if _WEIGHT_COPY_COUNT * size_bytes > available_bytes:
            raise ModelError(
                f"{model_name} has {param_count:,} parameters. "
                f"Measuring them requires {_WEIGHT_COPY_COUNT * size_bytes / 1e9:,.1f} GB, and {hint}"
            )
        with (
            preserve_rng_state(),
            _AllocationLimit(available_bytes if size_bytes else available_bytes // _WEIGHT_COPY_COUNT),
        ):
            return build_fn()
    except _AllocationLimitExceeded as error:
        raise ModelError(f"{model_name} is too large to be measured: {error}; {hint}") from None


def _measure_on_meta_device(construct_fn: Callable[[], nn.Module], limit_bytes: int) -> tuple[int, int]:
    """Return the model's parameter count and size in bytes, or (0, 0) if its constructor fails on meta tensors."""
    with suppress(Exception), preserve_rng_state(), warnings.catch_warnings(action="ignore"):
        with torch.device("meta"), _AllocationLimit(limit_bytes, _COUNTING_TIMEOUT_SECONDS):
            model = construct_fn()
        param_count = sum(parameter.numel() for parameter in model.parameters())
        return param_count, sum(tensor.nbytes for tensor in [*model.parameters(), *model.buffers()])
    return 0, 0


def build_model(entry: ModelEntry, instance_spec: ModelInstanceSpec, adapt: bool = True) -> nn.Module:
    """Build the model of `entry` on the CPU. If `adapt` is True, the model takes one tensor and returns one tensor."""
    # A builder that changes the thread count or TF32 settings would make its measurements incomparable.
    with preserve_torch_settings():
        model = construct_model(entry, instance_spec)
        move_to_cpu(model)
        if examples := load_example_inputs(instance_spec):
            register_example_input_hook(model, examples)
        elif is_user_model(instance_spec.model):
            _adapt_inputs(model, instance_spec.input_shape)
        if _has_lazy_tensors(model):
            _run_on_zeros(model, instance_spec.input_shape)
        if adapt:
            adapt_model(model, instance_spec)
    return model


def adapt_model(model: nn.Module, instance_spec: ModelInstanceSpec) -> None:
    if is_user_model(instance_spec.model) or instance_spec.model.weights:
        adapt_outputs(model, instance_spec)


def construct_model(entry: ModelEntry, instance_spec: ModelInstanceSpec) -> nn.Module:
    """Return the model from the builder of `entry`, without adapter hooks."""
    model_spec = instance_spec.model
    examples = load_example_inputs(instance_spec)
    input_shape = tuple(examples.tensors[0].shape[1:]) if examples else instance_spec.input_shape
    arguments = model_spec.arguments
    if instance_spec.numeric_input_indices is not None and read_signature(entry.build).has_field(
        NUMERIC_INPUTS_PARAMETER
    ):
        arguments = {NUMERIC_INPUTS_PARAMETER: instance_spec.numeric_input_indices} | arguments
    try:
        validate_inputs = None if examples else partial(_validate_model_inputs, instance_spec)
        model = call_constructor(entry.build, input_shape, instance_spec.num_outputs, arguments, validate_inputs)
    except ArgumentError as error:
        raise ModelError(f"{model_spec.name} cannot be built for inputs of {input_shape}: {error}") from error.__cause__
    if not isinstance(model, nn.Module):
        raise ModelError(
            f"The builder of {model_spec.name} returned {type(model).__name__}; it must return an nn.Module."
        )
    return model


def _adapt_inputs(model: nn.Module, input_shape: tuple[int, ...]) -> None:
    register_grayscale_to_rgb_hook(model, input_shape)
    if not _has_lazy_tensors(model):  # A probe would materialize the lazy layers.
        register_flatten_hook(model, input_shape)


def _has_lazy_tensors(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()]))


def _validate_model_inputs(instance_spec: ModelInstanceSpec, model: nn.Module) -> None:
    move_to_cpu(model)
    _adapt_inputs(model, instance_spec.input_shape)
    tensors = [
        leaf for leaf in tree_leaves(_run_on_zeros(model, instance_spec.input_shape)) if isinstance(leaf, Tensor)
    ]
    # A linear layer whose in_features equals the image width also runs without error, on each row of pixels.
    if tensors and not instance_spec.allows_any_outputs and all(tensor.squeeze().ndim > 2 for tensor in tensors):
        raise ModelError(
            f"{instance_spec.model.name} returns shape {tuple(tensors[0].shape)}; expected one vector per sample, "
            f"which is shape ({PROBE_BATCH_SIZE}, {instance_spec.num_outputs})."
        )


def _run_on_zeros(model: nn.Module, input_shape: tuple[int, ...]) -> object:
    model.eval()  # Do not use the return value of `eval()`: an overridden `train()` often returns None.
    with force_eager(), torch.no_grad(), CpuRedirect():
        return model(torch.zeros(PROBE_BATCH_SIZE, *input_shape))


def count_parameters(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())


def count_trainable_parameters(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters() if weight.requires_grad)


def list_weight_layers(model: nn.Module) -> list[nn.Linear | nn.Conv2d]:
    return [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
