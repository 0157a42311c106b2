"""A fake torch.mps with the bugs that the PyTorch issue tracker lists for the supported releases."""

import platform

import torch

from simulated_gpu.device import aten, collect_tensors

_POOLING_BACKWARD_OPS = (
    aten.avg_pool2d_backward,
    aten._adaptive_avg_pool2d_backward,
    aten.max_pool2d_with_indices_backward,
)


def install_patches(gpu, patch):
    gpu.kernel_hooks += [
        _reject_float64,
        _reject_overlapping_views,
        _inject_channels_last_bugs,
        _inject_fused_optimizer_bugs,
    ]
    functions = {
        "is_available": lambda: True,
        "synchronize": gpu.raise_sticky_error,
        "empty_cache": lambda: None,
        "recommended_max_memory": lambda: gpu.spec.memory,
        "driver_allocated_memory": lambda: gpu.peak_bytes,
        "manual_seed": gpu.manual_seed,
        "get_rng_state": gpu.get_rng_state,
        "set_rng_state": gpu.set_rng_state,
    }
    for name, function in functions.items():
        patch.setattr(torch.mps, name, function)
    patch.setattr(torch.cuda, "is_available", lambda: False)
    patch.setattr(platform, "system", lambda: "Darwin")


def _reject_float64(kernel, arguments, options):
    if torch.float64 in (options.get("dtype"), *(tensor.dtype for tensor in collect_tensors(arguments))):
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64.")


def _reject_overlapping_views(kernel, arguments, options):
    """Simulate pytorch/pytorch#187109: `index_select` makes its source contiguous first.

    For overlapping windows, that copy is far larger than the underlying storage.
    """
    if kernel.overloadpacket is aten.index_select and arguments[0].nbytes > arguments[0].untyped_storage().nbytes():
        raise RuntimeError(f"Invalid buffer size: {arguments[0].nbytes} bytes")


def _inject_channels_last_bugs(kernel, arguments, options):
    """Simulate pytorch/pytorch#175189 (wrong BatchNorm gradients) and #175190 (pooling backward aborts)."""
    operator = kernel.overloadpacket
    if operator is aten.native_batch_norm_backward and not arguments[1].is_contiguous():
        return tuple(None if gradient is None else 5 * gradient for gradient in kernel(*arguments, **options))
    if operator in _POOLING_BACKWARD_OPS and not arguments[1].is_contiguous():
        raise RuntimeError("[MPSNDArray, initWithBuffer:descriptor:] Error: buffer is not large enough")
    return None


def _inject_fused_optimizer_bugs(kernel, arguments, options):
    """Simulate pytorch/pytorch#186360: fused Adam ignores the gradient scaler, and fused SGD rejects it."""
    if kernel.overloadpacket is aten._fused_sgd_ and options.get("found_inf") is not None:
        raise RuntimeError("grad_scale and found_inf are not supported by MPS's fused SGD")
    if kernel.overloadpacket in (aten._fused_adam_, aten._fused_adamw_):
        options.pop("grad_scale", None)
        options.pop("found_inf", None)
