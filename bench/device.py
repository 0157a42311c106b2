"""Hardware capability detection and torch backend configuration."""

import ctypes
import functools
import logging
import math
import os
import platform
import random
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.metadata import version
from typing import Any

import numpy as np
import psutil
import torch

from bench.config.modes import AMP, COMPILE, FP32, GRAPH, Mode
from bench.errors import BadInputError, UnsupportedError, format_error, format_model_traceback, make_unknown_name_error
from bench.storage.records import Environment
from bench.storage.status import Outcome, Status

CPU = torch.device("cpu")
_RECORDED_PACKAGES = ("mlp-cnn-bench", "torch", "torchvision", "timm", "numpy", "pandas", "scikit-learn")
# The CPU allocators, MPS and the CUDA libraries report out-of-memory errors as a generic RuntimeError.
_OUT_OF_MEMORY_PATTERN = re.compile("allocate memory|not enough memory|out of memory|Invalid buffer size|ALLOC_FAILED")
_MMAP_THRESHOLD_BYTES = 32 << 20  # The largest M_MMAP_THRESHOLD that glibc accepts.
_TRIM_THRESHOLD_BYTES = 512 << 20


def resolve_device(name: str) -> torch.device:
    name = name.lower()
    if name == "auto":
        return next(device for device in map(torch.device, ("cuda:0", "mps", "cpu")) if not _get_device_error(device))
    if not re.fullmatch(r"cpu|mps|cuda(:\d{1,2})?", name):
        raise make_unknown_name_error("device", name, ["auto", "cpu", "cuda", "cuda:N", "mps"])
    device = torch.device("cuda:0" if name == "cuda" else name)
    if error_message := _get_device_error(device):
        raise BadInputError(f"--device {name} cannot be used: {error_message}. Use --device cpu or --device auto.")
    return device


def _get_device_error(device: torch.device) -> str:
    """Return the reason why `device` is unusable, or an empty string if it is usable."""
    if device.type == "cpu":
        return ""
    if not getattr(torch, device.type).is_available():
        return f"torch finds no {device.type.upper()} device"
    try:  # CUDA can be reported as available although torch has no kernels for the GPU's architecture.
        (torch.ones(2, 2, device=device) @ torch.ones(2, 2, device=device)).sum().item()
    except (RuntimeError, AssertionError) as error:
        return format_error(error)
    return ""


def count_usable_cores() -> int:
    """Return OMP_NUM_THREADS if it is set, or else the number of usable physical cores.

    Unlike torch's default, the count respects the process's CPU affinity and the container's CPU quota.
    """
    from joblib import cpu_count

    requested_threads = os.environ.get("OMP_NUM_THREADS", "")
    if requested_threads.isdigit() and int(requested_threads):
        return int(requested_threads)
    return min(cpu_count(), psutil.cpu_count(logical=False) or cpu_count())


def configure_worker(device: torch.device, num_threads: int) -> None:
    """Configure torch and malloc in a worker process.

    Call this before any kernel runs, because threads inherit the flush-denormal mode when they start.
    """
    torch.set_flush_denormal(True)
    _configure_malloc()
    # torch.compile imports this module on a CPU too, where it warns that there is no GPU.
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    _configure_backends(device, num_threads)


@contextmanager
def use_worker_settings(device: torch.device) -> Iterator[None]:
    """Apply the reversible worker settings for `device` to the current process, and restore them on exit."""
    with preserve_torch_settings(), torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        _configure_backends(device, count_usable_cores())
        yield


@contextmanager
def preserve_torch_settings() -> Iterator[None]:
    """Restore torch's global settings when the context exits."""
    saved_settings = [(getter, setter, getter()) for getter, setter in _get_setting_accessors()]
    # `fp32_precision` is the only TF32 flag that is readable regardless of which TF32 API has been used.
    precisions = [backend.fp32_precision for backend in _get_precision_backends()]
    try:
        yield
    finally:
        for getter, setter, value in saved_settings:
            if getter() != value:
                setter(value)
        if precisions != [backend.fp32_precision for backend in _get_precision_backends()]:
            _restore_precisions(precisions)


@contextmanager
def preserve_rng_state(device: torch.device = CPU) -> Iterator[None]:
    """Restore the state of the Python, NumPy and torch random number generators when the context exits."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _get_setting_accessors() -> list[tuple[Callable[[], Any], Callable[[Any], object]]]:
    """Return a `(getter, setter)` pair for each global torch setting."""
    backends = torch.backends
    cudnn_flags = [(backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic")]
    return [
        (torch.get_num_threads, torch.set_num_threads),
        (torch.get_default_dtype, torch.set_default_dtype),
        (torch.get_default_device, lambda device: torch.set_default_device(None if device == CPU else device)),
        (torch.is_grad_enabled, torch.set_grad_enabled),
        (torch.is_anomaly_enabled, torch.autograd.set_detect_anomaly),
        (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        (backends.mha.get_fastpath_enabled, backends.mha.set_fastpath_enabled),
        *(
            (functools.partial(getattr, *flag), functools.partial(setattr, *flag))
            for flag in [*cudnn_flags, (backends.mkldnn, "enabled")]
        ),
    ]


def _restore_precisions(precisions: list[str]) -> None:
    matmul, conv, _, cpu_matmul = precisions
    torch.backends.cudnn.allow_tf32 = conv == "tf32"
    tf32_precision = "medium" if cpu_matmul == "bf16" else "high"
    torch.set_float32_matmul_precision(tf32_precision if matmul == "tf32" else "highest")
    for backend, precision in zip(_get_precision_backends(), precisions, strict=True):
        backend.fp32_precision = precision


def _configure_backends(device: torch.device, num_threads: int) -> None:
    torch.set_num_threads(num_threads)
    # TF32 has a legacy API and a new API, and torch raises an error if they disagree. Inductor reads the legacy one.
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    for backend in _get_precision_backends():
        backend.fp32_precision = "ieee"
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True


def _get_precision_backends() -> tuple[Any, ...]:
    backends: Any = torch.backends
    return backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul


def _configure_malloc() -> None:
    """Make glibc reuse freed activation memory instead of returning it to the operating system.

    Releasing that memory and faulting its pages in again takes about a sixth of the step time.
    """
    if format_allocator_settings():
        trim_threshold, mmap_threshold = -1, -3  # M_TRIM_THRESHOLD and M_MMAP_THRESHOLD in malloc.h.
        ctypes.CDLL(None).mallopt(mmap_threshold, _MMAP_THRESHOLD_BYTES)
        ctypes.CDLL(None).mallopt(trim_threshold, _TRIM_THRESHOLD_BYTES)


def format_allocator_settings() -> str | None:
    """Return the environment variables that reproduce a worker's malloc settings, or None without glibc."""
    if platform.libc_ver()[0] != "glibc":
        return None
    return f"MALLOC_MMAP_THRESHOLD_={_MMAP_THRESHOLD_BYTES} MALLOC_TRIM_THRESHOLD_={_TRIM_THRESHOLD_BYTES}"


def get_amp_dtype(device: torch.device) -> torch.dtype | None:
    """Return the half-precision dtype that `device` supports natively, or None. Emulation is far slower than fp32."""
    if device.type == "cuda":
        # `is_bf16_supported` is unsuitable: it queries the current device, and includes emulation by default.
        capability = torch.cuda.get_device_capability(device)
        if capability >= (8, 0):
            return torch.bfloat16
        return torch.float16 if capability >= (7, 0) else None
    if device.type == "mps":
        return torch.float16
    return torch.bfloat16 if _has_native_cpu_bfloat16() else None


def _has_native_cpu_bfloat16() -> bool:
    # The CPU must have the instructions, and oneDNN, which ONEDNN_MAX_CPU_ISA can restrict, must use them.
    capabilities = torch.cpu.get_capabilities()
    has_instructions = any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return has_instructions and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def resolve_mode_dtype(mode: Mode, device: torch.device) -> torch.dtype:
    """Return the compute dtype of `mode`. Raise UnsupportedError if `device` does not support `mode`."""
    if mode.needs_cuda and device.type != "cuda":
        raise UnsupportedError(f"CUDA graphs need an NVIDIA GPU (--device cuda); got --device {device.type}")
    if not mode.amp:
        return torch.float32
    if (dtype := get_amp_dtype(device)) is None:
        raise UnsupportedError(f"this {device.type.upper()} has no native half precision")
    return dtype


def get_default_modes(device: torch.device) -> list[Mode]:
    if device.type == "mps":  # Inductor's Metal backend is a prototype.
        return [FP32, AMP]
    modes = [FP32, AMP, COMPILE.with_amp]
    if get_amp_dtype(device) is None:  # Without AMP, only COMPILE measures the effect of compilation.
        modes.append(COMPILE)
    elif device.type == "cuda":
        modes.append(GRAPH.with_amp)
    return modes


def uses_fast_kernels(mode: Mode, device: torch.device) -> bool:
    """Return whether to use channels-last tensors, fused optimizers and on-device batch indexing.

    On MPS, each gives incorrect results or crashes in some supported torch release: pytorch/pytorch#175189, #189233,
    #186360 and #187109.
    """
    return not mode.is_reference and device.type != "mps"


def create_autocast_context(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    # The weight cache is incompatible with CUDA graph capture, and a step casts each weight only once anyway.
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype, cache_enabled=False)


def force_eager() -> AbstractContextManager[Any]:
    """Return a context in which code runs eagerly, even if the model itself applies `torch.compile`."""
    # Nothing can be compiled before dynamo is imported, and importing it takes over a second.
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def format_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def get_synchronize_fn(device: torch.device) -> Callable[[], None]:
    if device.type == "cuda":
        return functools.partial(torch.cuda.synchronize, device)
    return torch.mps.synchronize if device.type == "mps" else lambda: None


def get_free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    available = psutil.virtual_memory().available
    if device.type == "mps":  # Above `recommended_max_memory()`, MPS swaps long before it raises an error.
        return min(torch.mps.recommended_max_memory() - get_reserved_memory(device), available)
    return available


def get_reserved_memory(device: torch.device) -> int:
    """Return the bytes that this process has reserved on `device`, including the allocator's cache."""
    return torch.cuda.memory_reserved(device) if device.type == "cuda" else torch.mps.driver_allocated_memory()


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(_OUT_OF_MEMORY_PATTERN.search(str(error)))


def make_failure_status(error: BaseException) -> Status:
    """Convert `error` to the status of a result record."""
    if isinstance(error, UnsupportedError):
        return Status(Outcome.UNSUPPORTED, str(error))
    if is_out_of_memory(error):
        return Status(Outcome.OUT_OF_MEMORY, format_error(error))
    return Status(Outcome.FAILED, format_error(error), format_model_traceback(error))


def describe_hardware(device: torch.device, num_threads: int) -> str:
    """Return a description of the hardware. Timings are comparable only if their descriptions are equal."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    capabilities = torch.cpu.get_capabilities()
    processor = capabilities.get("cpu_name") or platform.machine()
    if device.type == "mps":
        return f"{processor} (MPS)"
    instructions = torch.backends.cpu.get_cpu_capability()
    if _has_native_cpu_bfloat16():
        instructions += " with bfloat16"
    return f"{processor} ({instructions}), {num_threads} {'thread' if num_threads == 1 else 'threads'}"


def collect_environment(device: torch.device, num_threads: int) -> Environment:
    dtype = get_amp_dtype(device)
    return Environment(
        hardware=describe_hardware(device, num_threads),
        device=device.type,
        threads=num_threads,
        memory_gb=math.floor(psutil.virtual_memory().total / 1e9),
        amp_dtype=format_dtype(dtype) if dtype else None,
        tf32=False,
        system=f"{platform.system()} {platform.machine()}",
        versions={"python": platform.python_version()} | {name: version(name) for name in _RECORDED_PACKAGES},
    )
