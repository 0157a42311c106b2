"""Probes of how a model uses its parameters, and of whether an optimization changes its outputs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from bench.errors import BenchError, format_error
from bench.modeling.adapters import PROBE_BATCH_SIZE
from bench.modeling.state import call_and_detect_randomness, use_probe_mode

_EQUIVALENCE_TOLERANCE = 0.01  # Maximum of norm(optimized outputs - reference outputs) / norm(reference outputs).
ForwardFn = Callable[[Tensor], Tensor]

_METADATA_ATTRIBUTES = {"shape", "size", "dtype", "device", "ndim", "dim", "numel", "is_cuda", "requires_grad"}
_AUTOGRAD_BYPASS_OPS = {"data", "detach", "__setitem__"}  # Operations that can modify a weight outside autograd.
_MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_MIN_MASKED_FRACTION = 0.01
_WEIGHT_ACCESS_MESSAGE = "the model uses a layer's weight outside that layer's forward pass"


def find_incompatibility(
    model: nn.Module,
    input_shape: Sequence[int],
    optimization_context: Callable[[], AbstractContextManager[ForwardFn]],
    check_training: bool = True,
) -> str | None:
    """Return why the forward function from `optimization_context` is not equivalent to `model`, or None."""
    for training in (False, True) if check_training else (False,):
        try:
            expected = _run_probe_pass(model, model, input_shape, training)
        except Exception:  # The unoptimized model fails too; its next call reports the error.
            continue
        try:
            with optimization_context() as forward:
                actual = _run_probe_pass(model, forward, input_shape, training)
        except Exception as error:
            return format_error(error)
        if expected is None or actual is None or not expected.isfinite().all():
            continue
        if actual.shape != expected.shape:
            return f"its outputs change from shape {tuple(expected.shape)} to {tuple(actual.shape)}"
        if not (actual - expected).norm() <= _EQUIVALENCE_TOLERANCE * expected.norm():
            relative_error = float((actual - expected).norm() / expected.norm())
            return f"its outputs change by {relative_error:.1%}; the tolerance is {_EQUIVALENCE_TOLERANCE:.0%}"
    return None


def _run_probe_pass(model: nn.Module, forward: ForwardFn, input_shape: Sequence[int], training: bool) -> Tensor | None:
    """Return the outputs of `forward`, or None if they are random. If `training`, also run the backward pass."""
    with use_probe_mode(model, training), torch.set_grad_enabled(training):
        for layer in model.modules():
            # BatchNorm on a small batch amplifies rounding error, and a dropout mask depends on the memory format.
            if isinstance(layer, nn.modules.batchnorm._BatchNorm | nn.modules.dropout._DropoutNd):
                layer.training = False
        outputs, is_random = call_and_detect_randomness(forward, torch.randn(PROBE_BATCH_SIZE, *input_shape))
        if outputs.requires_grad and training:
            outputs.square().sum().backward()
        return None if is_random else outputs.detach().float()


@dataclass(frozen=True)
class WeightUsage:
    # Parameters that the model masks, clamps or reparametrizes, or whose gradients it changes.
    constrained: set[Tensor] = field(default_factory=set)
    # Trainable nn.Linear layers without hooks, whose parameters are used only in their own forward pass.
    standard_layers: list[nn.Linear] = field(default_factory=list)


EMPTY_WEIGHT_USAGE = WeightUsage()  # The WeightUsage of a model that was not passed to `inspect_weight_usage`.


def inspect_weight_usage(model: nn.Module, input_shape: Sequence[int]) -> WeightUsage:
    """Record parameter usage in one eval pass and one training pass on the CPU. Preserves the model's state."""
    parameters = list(model.parameters())
    linear_layers = [layer for layer in model.modules() if type(layer) is nn.Linear and _is_unmodified_linear(layer)]
    recorder = _ParameterUseRecorder(parameters)
    call_counts: Counter[nn.Module] = Counter()
    with use_probe_mode(model), ExitStack() as hooks:
        for layer in linear_layers:
            hooks.enter_context(layer.register_forward_pre_hook(lambda module, _: call_counts.update([module])))
        for training in (False, True):
            with torch.set_grad_enabled(training), recorder:
                model.train(training)
                outputs = model(torch.randn(PROBE_BATCH_SIZE, *input_shape))
        if outputs.requires_grad:
            with suppress(RuntimeError):  # The training loop reports a failure of the backward pass.
                outputs.backward(torch.randn_like(outputs))
        constrained: set[Tensor] = {
            weight for weight in parameters if _is_constrained(weight, recorder.uses[id(weight)])
        }
    constrained |= {weight for layer in model.modules() for weight in _list_reparametrized_weights(layer)}
    owner_counts = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))

    def is_exclusive(weight: nn.Parameter, layer: nn.Linear) -> bool:
        is_only_applied = recorder.uses[id(weight)] == Counter(linear=call_counts[layer])
        return is_only_applied and weight.requires_grad and owner_counts[weight] == 1 and weight not in constrained

    exclusive_layers = [
        layer for layer in linear_layers if all(is_exclusive(weight, layer) for weight in layer.parameters())
    ]
    return WeightUsage(constrained, [layer for layer in exclusive_layers if call_counts[layer]])


def _is_unmodified_linear(layer: nn.Linear) -> bool:
    has_hooks = any(getattr(layer, hooks) for hooks in _MODULE_HOOKS)
    return "forward" not in vars(layer) and "weight" in layer._parameters and not has_hooks


def _is_constrained(weight: Tensor, uses: Counter[str]) -> bool:
    has_hooks = bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)
    is_written = any(name in _AUTOGRAD_BYPASS_OPS or (name.endswith("_") and not name.endswith("__")) for name in uses)
    return has_hooks or is_written or _is_masked(weight)


def _is_masked(weight: Tensor) -> bool:
    """Return whether the zeros of `weight` have zero gradient, so that SGD or Adam would leave them at zero."""
    if weight.grad is None or weight.grad.is_sparse or not weight.grad.any():
        return False
    zeros = weight == 0
    return bool(zeros.sum() > _MIN_MASKED_FRACTION * weight.numel()) and not weight.grad[zeros].any()


def _list_reparametrized_weights(layer: nn.Module) -> list[nn.Parameter]:
    """Return the parameters from which pruning, weight normalization or a parametrization computes the weight."""
    if isinstance(layer, parametrize.ParametrizationList):
        return list(layer.parameters())
    is_computed = isinstance(vars(layer).get("weight"), Tensor)
    return [weight for name, weight in layer.named_parameters(recurse=False) if is_computed and name != "bias"]


class _ParameterUseRecorder(TorchFunctionMode):
    """A mode that counts, per parameter, the functions and attributes that access its values."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameter_ids = set(map(id, parameters))
        self.uses: dict[int, Counter[str]] = defaultdict(Counter)

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):  # `func` accesses a property, so record the property's name.
            name = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
        for value in tree_leaves((args, kwargs)) if name not in _METADATA_ATTRIBUTES else ():
            if id(value) in self.parameter_ids:
                # An in-place function writes only to its first argument.
                self.uses[id(value)][name if args and value is args[0] else name.rstrip("_")] += 1
        return func(*args, **kwargs or {})


class WeightAccessError(BenchError):
    """During training, a model accessed a weight that the probe had classified as used only by its own layer."""


class GuardedWeight:
    """A proxy for a reparametrized layer's weight. It exposes the weight's metadata and raises on any other use."""

    def __init__(self, template: Tensor, shape: Sequence[int]) -> None:
        self.template = template
        self.dimensions = shape

    def __getattr__(self, name: str) -> Any:
        if name in _METADATA_ATTRIBUTES:
            return getattr(self.template.new_empty(()).expand(*self.dimensions).requires_grad_(), name)
        if name.startswith("_"):
            raise AttributeError(name)
        self._raise_access_error()

    def _raise_access_error(self, *_: object, **__: object) -> NoReturn:
        raise WeightAccessError(f"{_WEIGHT_ACCESS_MESSAGE} (weight shape {tuple(self.dimensions)})")

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], *_: object, **__: object) -> NoReturn:
        raise WeightAccessError(f"{_WEIGHT_ACCESS_MESSAGE} (in a call to `{getattr(func, '__name__', func)}`)")

    __getitem__ = __setitem__ = __neg__ = __pow__ = __abs__ = _raise_access_error
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = __radd__ = __rsub__ = __rmul__ = __lt__ = __gt__ = (
        _raise_access_error
    )
