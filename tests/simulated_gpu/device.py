"""A simulated device that computes real values: CPU tensors whose storage is registered as device memory.

A `TorchFunctionMode` reports the simulated device to Python code. A `TorchDispatchMode` intercepts every kernel and
raises the errors that a real GPU would raise.
"""

import weakref
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._foreach_utils import _group_tensors_by_device_and_dtype
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
CPU = torch.device("cpu")
HALF_DTYPES = (torch.float16, torch.bfloat16)
MATMUL_OPS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm)
_FP32_ACCUMULATION_OPS = (*MATMUL_OPS, aten.convolution, aten.convolution_backward, aten.native_layer_norm_backward)
_INDEXING_OPS = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


@dataclass(frozen=True)
class GpuSpec:
    type: str
    name: str
    capability: tuple[int, int] | None = None
    memory: int = 2 << 30


def collect_tensors(*values):
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple | dict):
            tensors += collect_tensors(*(value.values() if isinstance(value, dict) else value))
    return tensors


class SimulatedGpu:
    def __init__(self, spec):
        self.spec = spec
        self.device = torch.device(spec.type, 0)
        self.storages = {}
        self.allocated_bytes = 0
        self.peak_bytes = 0
        self.seed, self.offset = 0, 0  # The Philox RNG state, independent of the CPU generator.
        self.sticky_error = None  # An error message that every subsequent call raises.
        self.sync_debug_mode = "default"
        self.capturing_graph = None
        self.kernel_hooks = []  # Called before each kernel; a return value replaces its result.
        # Whether the current call specifies this device (None if it specifies none), and has an input on it.
        self.targets_device, self.has_device_input = None, False

    @contextmanager
    def install_modes(self, patch):
        gpu = self
        autocast = torch.autocast

        class Autocast(autocast):
            def __init__(self, device_type, *arguments, **options):
                super().__init__("cpu" if device_type == gpu.spec.type else device_type, *arguments, **options)

        def group_tensors(lists, with_indices=False):
            # The original is implemented in C++, so it reports the CPU as the device.
            groups = _group_tensors_by_device_and_dtype(lists, with_indices)
            return {(lists[0][0].device, dtype): members for (_, dtype), members in groups.items()}

        patch.setattr(torch, "autocast", Autocast)
        patch.setattr(torch.optim.Optimizer, "_group_tensors_by_device_and_dtype", staticmethod(group_tensors))
        with _DevicePlacementMode(self), _KernelDispatchMode(self):
            yield

    def contains_tensor(self, tensor):
        return tensor.layout == torch.strided and id(tensor.untyped_storage()) in self.storages

    def allocate(self, tensor):
        storage = tensor.untyped_storage()
        key = id(storage)
        byte_count = storage.nbytes()
        if key in self.storages:
            return
        if self.allocated_bytes + byte_count > self.spec.memory:
            if self.spec.type == "mps":
                raise RuntimeError(f"MPS backend out of memory. Tried to allocate {byte_count} bytes")
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {byte_count} bytes")

        def release_storage(_):
            del self.storages[key]
            self.allocated_bytes -= byte_count

        self.storages[key] = weakref.ref(storage, release_storage)
        self.allocated_bytes += byte_count
        self.peak_bytes = max(self.peak_bytes, self.allocated_bytes)

    def raise_sticky_error(self):
        if self.sticky_error:
            raise RuntimeError(self.sticky_error)

    def synchronize_host(self):
        """Simulate the host-device synchronization of a read or a blocking copy."""
        self.raise_sticky_error()
        if self.sync_debug_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        if self.capturing_graph:
            self.capturing_graph.invalidate_capture()

    def manual_seed(self, seed):
        self.set_rng_state(torch.tensor([seed, 0]))

    def get_rng_state(self, device=None):
        return torch.tensor([self.seed, self.offset])

    def set_rng_state(self, state, device=None):
        if self.capturing_graph:
            raise RuntimeError("Cannot set the generator's state during CUDA graph capture")
        self.seed, self.offset = state.tolist()

    def launch_kernel(self, kernel, arguments, options):
        for hook in self.kernel_hooks:
            if (result := hook(kernel, arguments, options)) is not None:
                return result
        if torch.Tag.nondeterministic_seeded in kernel.tags:
            return self._run_random_kernel(kernel, arguments, options)
        if (
            kernel.overloadpacket in _FP32_ACCUMULATION_OPS
            and arguments[0].dtype in HALF_DTYPES
            and "out" not in options
        ):
            # Accumulate in fp32 and round the result, regardless of the CPU's half-precision support.
            result = kernel(*tree_map_only(Tensor, Tensor.float, arguments), **options)
            return tree_map_only(Tensor, lambda tensor: tensor.to(arguments[0].dtype), result)
        return kernel(*arguments, **options)

    def _run_random_kernel(self, kernel, arguments, options):
        generator = torch.default_generator
        host_rng_state = generator.get_state()
        generator.manual_seed(hash((self.seed, self.offset)) % 2**32)
        self.offset += 4
        try:
            return kernel(*arguments, **options)
        finally:
            generator.set_state(host_rng_state)


class _DevicePlacementMode(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu
        self.property_values = {
            Tensor.device.__get__: gpu.device,
            Tensor.is_cuda.__get__: gpu.spec.type == "cuda",
            Tensor.is_mps.__get__: gpu.spec.type == "mps",
            Tensor.is_cpu.__get__: False,
        }

    def __torch_function__(self, function, types, arguments=(), options=None):
        gpu = self.gpu
        options = dict(options or {})
        has_device_input = any(map(gpu.contains_tensor, collect_tensors(arguments, options)))
        if has_device_input and function in self.property_values:
            return self.property_values[function]
        if has_device_input and function in (Tensor.numpy, Tensor.__array__):
            raise TypeError(f"can't convert {gpu.device} device type tensor to numpy. Use Tensor.cpu() first.")
        if has_device_input and function is Tensor.tolist:
            gpu.synchronize_host()
        if function is Tensor.cpu:
            return self._move_tensor(arguments[0], CPU, **options)
        if function is Tensor.cuda:
            return self._move_tensor(arguments[0], gpu.device)
        if function is Tensor.to:
            return self._move_tensor(*arguments, **options)
        targets_device = None
        if options.get("device") is not None and function is not torch._C._nn._parse_to:
            if targets_device := self._is_simulated_device(options["device"]):
                options["device"] = CPU
            if targets_device and function in (torch.tensor, torch.as_tensor):
                return self._move_tensor(function(*arguments, **options), gpu.device)
        with self._set_call_context(targets_device, has_device_input):
            return function(*arguments, **options)

    def _move_tensor(self, tensor, *arguments, copy=False, **options):
        device, dtype, _, memory_format = torch._C._nn._parse_to(*arguments, **options)
        is_on_device = self.gpu.contains_tensor(tensor)
        if other_tensors := collect_tensors(arguments, options):
            targets_device = self.gpu.contains_tensor(other_tensors[0])
        else:
            targets_device = is_on_device if device is None else self._is_simulated_device(device)
        with self._set_call_context(targets_device, is_on_device):
            layout = memory_format or torch.preserve_format
            return tensor.to(dtype or tensor.dtype, copy=copy or targets_device != is_on_device, memory_format=layout)

    def _is_simulated_device(self, device):
        device = torch.device(device)
        if device.type not in ("cpu", "meta", self.gpu.spec.type) or device.index:
            raise RuntimeError(f"invalid device: {device}")
        return device.type == self.gpu.spec.type

    @contextmanager
    def _set_call_context(self, targets_device, has_device_input):
        gpu = self.gpu
        previous_state = gpu.targets_device, gpu.has_device_input
        gpu.targets_device = targets_device
        gpu.has_device_input = has_device_input
        try:
            yield
        finally:
            gpu.targets_device, gpu.has_device_input = previous_state


class _KernelDispatchMode(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, kernel, types, arguments=(), options=None):
        with torch._C.DisableTorchFunction():
            return self._dispatch_kernel(kernel, arguments, options or {})

    def _dispatch_kernel(self, kernel, arguments, options):
        gpu = self.gpu
        inputs = collect_tensors(arguments, options)
        device_inputs = [tensor for tensor in inputs if gpu.contains_tensor(tensor)]
        input_on_device = bool(device_inputs) if inputs else gpu.has_device_input
        output_on_device = input_on_device if gpu.targets_device is None else gpu.targets_device
        if kernel.is_view or not (device_inputs or output_on_device):
            return kernel(*arguments, **options)
        gpu.raise_sticky_error()
        if self._is_host_transfer(kernel, inputs, device_inputs, input_on_device != output_on_device):
            gpu.synchronize_host()
        result = (gpu.capturing_graph or gpu).launch_kernel(kernel, arguments, options)
        if output_on_device:
            input_storage_ids = {id(tensor.untyped_storage()) for tensor in inputs}
            for tensor in collect_tensors(result):
                if id(tensor.untyped_storage()) not in input_storage_ids:
                    gpu.allocate(tensor)
        return result

    def _is_host_transfer(self, kernel, inputs, device_inputs, changes_device):
        """Return whether `kernel` transfers data between host and device. Raise if a GPU rejects its CPU inputs."""
        operator = kernel.overloadpacket
        if operator is aten._to_copy:
            return changes_device
        if operator is aten.copy_:
            return len(device_inputs) == 1
        host_inputs = [tensor for tensor in inputs if not self.gpu.contains_tensor(tensor) and tensor.numel()]
        if operator in _INDEXING_OPS and self.gpu.contains_tensor(inputs[0]):
            return any(tensor.ndim for tensor in host_inputs) or any(
                tensor.dtype == torch.bool for tensor in inputs[1:]
            )
        # A CPU scalar tensor is valid as a kernel input, but not as its output.
        writes_host = kernel._schema.is_mutable and not self.gpu.contains_tensor(inputs[0])
        if device_inputs and (writes_host or any(tensor.ndim for tensor in host_inputs)):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {kernel} got a CPU tensor")
        return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(kernel.tags))
