"""Model statistics that need no timing: parameters, FLOPs, architecture and graph breaks."""

import hashlib
import inspect
import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from bench.config.modes import COMPILE
from bench.config.specs import ModelInstanceSpec, Phase, compute_digest, is_image_shape
from bench.device import force_eager, make_failure_status, preserve_torch_settings
from bench.errors import BadInputError, ModelError
from bench.modeling.adapters import PROBE_BATCH_SIZE
from bench.modeling.architecture import infer_architecture
from bench.modeling.building import (
    adapt_model,
    build_model,
    build_with_memory_limit,
    construct_model,
    count_parameters,
    count_trainable_parameters,
)
from bench.modeling.fingerprinting import compute_fingerprint
from bench.modeling.optimization import verify_compilation
from bench.modeling.state import CpuRedirect, preserve_model_state, seed_everything, use_probe_mode
from bench.modeling.validation import (
    check_eval_mode,
    check_state_dict_round_trip,
    validate_forward_pass,
    validate_parameter_registration,
)
from bench.modeling.weights import load_weights
from bench.registry import zoo
from bench.registry.entries import ModelEntry
from bench.registry.importing import compute_code_digest, compute_syntax_digest
from bench.registry.lookup import is_python_object, is_user_model, load_model_entry
from bench.storage.records import LayerStats, ModelStats
from bench.storage.status import OK
from bench.workers.worker import ProgressCallback, WorkerError

# Matches the names of ATen operations that cost O(1) FLOPs per element, which FLOP counts exclude by convention.
_CHEAP_OP_PATTERN = re.compile(
    r"norm|pool|softmax|sample|pad|dropout|index|gather|scatter|embedding|copy|clone|view|slice|select|split|fill|"
    r"shuffle|unfold|im2col|col2im|repeat|rand|bernoulli|uniform|zero|ones|empty|full|sort|topk|loss|scalar|"
    r"(relu|glu|gelu|silu|mish|elu|swish|sigmoid|tanh|softplus|shrink|threshold|diagonal|strided|rrelu)|"
    r"^_?(cat|stack|roll|flip|arange|linspace|eye|tri[lu]|cum\w+|a?m(in|ax)|arg\w+|sum|mean|var\w*|std\w*|prod|"
    r"all|any|where|nonzero|unique\w*|bincount|histc|bucketize|floor_divide|equal|is\w+|lift\w*|assert\w*|"
    r"add|sub|mul|div|pow|clamp\w*|floor|round|exp|log\w*|set|resize|(un)?squeeze|t|transpose|detach)_?$"
)
# Maximum ratio of broadcast output elements to counted FLOPs. Above this ratio, `uncounted_ops` lists broadcasting.
_MAX_UNCOUNTED_FRACTION = 0.01

# Limits for averaging the FLOPs of a stochastic model: the number of passes, and their total FLOPs per sample.
_MAX_STOCHASTIC_PASSES = 32
_MAX_STOCHASTIC_FLOPS = 3 * 10**10


def _make_matmul_counter(operand_index: int) -> Callable[[Any, Any], int]:
    """Return a multiply-add counter for a matmul whose operands are `args[operand_index]` and the next argument."""

    def count_matmul_macs(args: Any, outputs: Any) -> int:
        left, right = args[operand_index : operand_index + 2]
        return left.numel() * (right.shape[-1] if right.ndim > 1 else 1)

    return count_matmul_macs


def _count_conv_macs(inputs: Tensor, weight: Tensor, outputs: Tensor, transposed: bool) -> int:
    return (inputs if transposed else outputs).numel() * weight[0].numel()


def _count_conv_backward_macs(args: Any, outputs: Any) -> int:
    """Count the multiply-adds of the input gradient and the weight gradient. Each costs one forward pass."""
    grad_output, inputs, weight = args[:3]
    return sum(args[10][:2]) * _count_conv_macs(inputs, weight, grad_output, transposed=args[7])


_MAC_COUNTERS: dict[str, Callable[[Any, Any], int]] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot"), _make_matmul_counter(0)),
    **dict.fromkeys(("addmm", "addmm_", "baddbmm", "baddbmm_", "addbmm", "addmv"), _make_matmul_counter(1)),
    "convolution": lambda args, outputs: _count_conv_macs(args[0], args[1], outputs, transposed=args[6]),
    "convolution_backward": _count_conv_backward_macs,
}


class FlopCounter(TorchDispatchMode):
    """A dispatch mode that counts FLOPs, at two per multiply-add.

    PyTorch's FlopCounterMode ignores `groups` in convolution gradients and silently skips unknown operations.
    """

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0
        self._unknown_ops: set[str] = set()
        self._broadcast_elements = 0  # Output elements of products and distances that are computed by broadcasting.

    @property
    def uncounted_ops(self) -> set[str]:
        return self._unknown_ops | (
            {"products by broadcasting"} if self._broadcast_elements > _MAX_UNCOUNTED_FRACTION * self.flops else set()
        )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        outputs = func(*args, **kwargs or {})
        op_name = func.overloadpacket.__name__
        is_dense = not any(isinstance(argument, Tensor) and argument.layout is not torch.strided for argument in args)
        if func.namespace not in ("aten", "prim", "profiler"):
            self._unknown_ops.add(f"{func.namespace}::{op_name}")
        elif op_name in _MAC_COUNTERS and is_dense:
            self.flops += 2 * _MAC_COUNTERS[op_name](args, outputs)
        elif op_name in ("mul", "sub") and _is_outer_broadcast(args, outputs):
            self._broadcast_elements += outputs.numel()
        elif func.namespace == "aten" and not (
            func.is_view or torch.Tag.pointwise in func.tags or _CHEAP_OP_PATTERN.search(op_name)
        ):
            self._unknown_ops.add(op_name.strip("_").removesuffix("_backward").removesuffix("_forward"))
        return outputs


def _is_outer_broadcast(args: Any, outputs: Tensor) -> bool:
    return outputs.numel() > max(argument.numel() for argument in args if isinstance(argument, Tensor))


@contextmanager
def count_flops() -> Iterator[FlopCounter]:
    # Disable the fused attention and RNN kernels, whose matrix multiplications are not dispatched individually.
    with preserve_torch_settings(), sdpa_kernel(SDPBackend.MATH), FlopCounter() as counter:
        torch.backends.mha.set_fastpath_enabled(False)
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        torch.backends.cudnn.enabled = False
        yield counter


class _FlopCounts(NamedTuple):
    """FLOP counts per sample."""

    forward: int
    forward_backward: int
    uncounted_ops: set[str]


def compute_model_stats(instance_spec: ModelInstanceSpec) -> ModelStats:
    spec = instance_spec.model
    input_shape = instance_spec.input_shape
    entry = load_model_entry(spec)
    seed_everything(0)
    model = build_with_memory_limit(
        spec.name,
        lambda: build_model(entry, instance_spec, adapt=False),
        lambda: construct_model(entry.disable_download(), instance_spec),
    )
    is_user_defined = is_user_model(spec)
    if is_user_defined and not instance_spec.allows_any_outputs:
        validate_forward_pass(model, spec.name, input_shape)
    adapt_model(model, instance_spec)
    is_function = is_python_object(spec)
    source_digest = _compute_behavior_digest(entry, model, input_shape) if is_function else compute_code_digest(entry)
    if is_user_defined:
        validate_parameter_registration(model, spec.name, input_shape)
    # For tabular data, the checkpoint determines the input width.
    if spec.weights and (is_image_shape(input_shape) or instance_spec.allows_any_outputs):
        load_weights(model, spec.weights, spec.name)
    inference_counts = _count_pass_flops(model, input_shape, training=False)
    training_counts = _count_pass_flops(model, input_shape, training=True)
    train_flops = training_counts.forward_backward
    if training_counts.forward != inference_counts.forward:
        train_flops = _estimate_mean_train_flops(model, input_shape, train_flops)
    model_stats = ModelStats(
        name=instance_spec.id,
        model=spec.name,
        status=OK,
        spec=replace(spec, factory=None, checkout=None),
        input_shape=list(input_shape),
        code=source_digest,
        syntax="" if is_function else compute_syntax_digest(entry),
        params=count_parameters(model),
        flops=inference_counts.forward,
        train_flops=train_flops,
        layers=_count_layer_parameters(model),
        description=entry.description,
        note=entry.note,
        bands=dict(entry.bands),
        structure=infer_architecture(model, input_shape, train_flops, spec),
        trained_params=count_trainable_parameters(model),
        uncounted=sorted(inference_counts.uncounted_ops | training_counts.uncounted_ops),
        altered="; ".join(filter(None, [entry.altered, *zoo.list_modifications(model)])),
    )
    if not is_user_defined or instance_spec.allows_any_outputs:
        return model_stats
    warnings = check_eval_mode(model, spec.name, input_shape)
    if model_stats.is_pretrained and not (spec.weights or spec.normalization):
        warnings.append(
            f"The weights of {spec.name} are not random, so it is treated as pretrained. Its inputs are standardized "
            "with this dataset's statistics; pass --mean and --std if it expects a different image normalization."
        )
    return replace(
        model_stats,
        warnings=warnings,
        unsavable=check_state_dict_round_trip(model, lambda: build_model(entry, instance_spec), input_shape),
    )


def add_fingerprint(model_stats: ModelStats, instance_spec: ModelInstanceSpec) -> ModelStats:
    # Fingerprinting is best-effort. Without a fingerprint, the source digest identifies the model.
    with suppress(Exception):
        return replace(
            model_stats,
            fingerprints=[compute_fingerprint(load_model_entry(instance_spec.model), instance_spec)],
        )
    return model_stats


def _estimate_mean_train_flops(model: nn.Module, input_shape: tuple[int, ...], first_pass_flops: int) -> int:
    """Return the training FLOPs averaged over seeds, for a model that may skip layers randomly."""
    pass_count = min(max(_MAX_STOCHASTIC_FLOPS // max(first_pass_flops, 1), 2), _MAX_STOCHASTIC_PASSES)
    other_pass_flops = [
        _count_pass_flops(model, input_shape, True, seed).forward_backward for seed in range(1, pass_count)
    ]
    return round(statistics.fmean([first_pass_flops, *other_pass_flops]))


def _count_pass_flops(model: nn.Module, input_shape: tuple[int, ...], training: bool, seed: int = 0) -> _FlopCounts:
    with use_probe_mode(model, training, seed), torch.set_grad_enabled(training), count_flops() as counter:
        outputs = model(torch.randn(PROBE_BATCH_SIZE, *input_shape))
        forward_flops = counter.flops
        uncounted_ops = counter.uncounted_ops
        if outputs.requires_grad and training:
            outputs.sum().backward()
    return _FlopCounts(forward_flops // PROBE_BATCH_SIZE, counter.flops // PROBE_BATCH_SIZE, uncounted_ops)


def count_graph_breaks(instance_spec: ModelInstanceSpec, phase: Phase) -> int | None:
    """Return the number of graph breaks, or None if the model cannot be traced.

    The model is only traced, which requires no C++ compiler and is much faster than full compilation.
    """
    model = build_model(load_model_entry(instance_spec.model), instance_spec)
    model.train(phase is Phase.TRAIN)
    torch.compiler.reset()
    try:
        with verify_compilation(COMPILE) as compilation, torch.set_grad_enabled(model.training):
            torch.compile(model, backend="eager", dynamic=False)(
                torch.randn(PROBE_BATCH_SIZE, *instance_spec.input_shape)
            )
    except Exception:
        return None
    return compilation.graph_breaks


def _count_layer_parameters(model: nn.Module) -> list[LayerStats]:
    parameter_counts: Counter[str] = Counter()
    for name, weight in model.named_parameters():  # Tied weights are yielded once.
        layer_name = name.rpartition(".")[0]
        parameter_counts[layer_name] += weight.numel()
    return [
        LayerStats(name, type(model.get_submodule(name)).__name__, count) for name, count in parameter_counts.items()
    ]


def _compute_behavior_digest(entry: ModelEntry, model: nn.Module, input_shape: tuple[int, ...]) -> str:
    """Return a digest of the source, repr and outputs of a model that was passed as a Python object.

    Such a model has no source files, so this digest replaces the file digest.
    """
    with preserve_model_state(model), force_eager(), CpuRedirect():
        model.train()
        outputs = model(torch.randn(PROBE_BATCH_SIZE, *input_shape))
    source = ""
    with suppress(OSError, TypeError):
        source = inspect.getsource(entry.build)
    return compute_digest(source, repr(model), hashlib.sha256(outputs.detach().float().numpy().tobytes()).hexdigest())


class InvalidModelError(WorkerError):
    """The model cannot be imported or built, or is incompatible with the data."""


def collect_model_stats(
    instance_spec: ModelInstanceSpec, device: torch.device, progress_callback: ProgressCallback
) -> ModelStats:
    try:
        return add_fingerprint(compute_model_stats(instance_spec), instance_spec)
    except ModelError as error:
        raise InvalidModelError(make_failure_status(error)) from error
    except BadInputError:
        raise
    except Exception as error:
        return ModelStats(instance_spec.id, instance_spec.model.name, make_failure_status(error))
