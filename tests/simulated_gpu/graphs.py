"""Fake CUDA streams and graphs.

The behavior follows aten/src/ATen/cuda/CUDAGraph.cpp, CUDAGeneratorImpl.cpp and torch/cuda/graphs.py.
"""

import itertools
import weakref
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from simulated_gpu.device import MATMUL_OPS, collect_tensors

_STREAM_POOL_SIZE = 32  # torch assigns pooled streams round-robin.
_DEFAULT_STREAM = 0
_DEFAULT_CAPTURE_STREAM = -1


class StreamPool:
    """Tracks the current stream and the cuBLAS workspace of each stream."""

    def __init__(self, gpu):
        self.gpu = gpu
        self.current = FakeStream(gpu, _DEFAULT_STREAM)
        self.workspaces = {}
        self._stream_ids = itertools.cycle(range(1, _STREAM_POOL_SIZE + 1))

    def create_stream(self):
        return FakeStream(self.gpu, next(self._stream_ids))

    @contextmanager
    def use_stream(self, stream):
        previous_stream = self.current
        self.current = stream
        try:
            yield
        finally:
            self.current = previous_stream

    def get_workspace(self):
        if self.current.stream_id not in self.workspaces:
            self.workspaces[self.current.stream_id] = workspace = torch.UntypedStorage(8)
            if self.gpu.capturing_graph:
                self.gpu.capturing_graph.pool[id(workspace)] = workspace
        return self.workspaces[self.current.stream_id]

    def allocate_matmul_workspace(self, kernel, arguments, options):
        if kernel.overloadpacket in MATMUL_OPS:
            self.get_workspace()

    @contextmanager
    def capture_graph(self, graph, stream=None):
        """Simulate `torch.cuda.graph`, which does not restore the current stream if `capture_end` raises."""
        self.gpu.synchronize_host()
        previous_stream = self.current
        self.current = stream or FakeStream(self.gpu, _DEFAULT_CAPTURE_STREAM)
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()
            self.current = previous_stream


class FakeStream:
    def __init__(self, gpu, stream_id):
        self.gpu = gpu
        self.stream_id = stream_id

    def wait_stream(self, other):
        self.gpu.raise_sticky_error()

    def is_capturing(self):
        return self.gpu.capturing_graph is not None


class _TensorAddress:
    """A weak reference to the storage of a tensor, with its dtype, offset, shape and strides."""

    def __init__(self, tensor):
        self.storage = weakref.ref(tensor.untyped_storage())
        self.dtype = tensor.dtype
        self.geometry = tensor.storage_offset(), tensor.shape, tensor.stride()

    def to_tensor(self):
        return torch.empty(0, dtype=self.dtype).set_(self.storage(), *self.geometry)


class FakeCudaGraph:
    """Records kernels with their tensor addresses and scalar arguments. They take effect only on replay."""

    def __init__(self, streams):
        self.streams = streams
        self.gpu = streams.gpu
        self.kernels = []
        self.required_storages = []
        self.pool = {}  # Storages allocated during capture live as long as the graph.
        self.stream = None
        self.is_invalid = False

    def __del__(self):
        # The workspace is freed even if another graph on this stream still uses it (pytorch/pytorch#193402).
        if self.stream:
            self.streams.workspaces.pop(self.stream.stream_id, None)

    def capture_begin(self):
        if self.streams.current.stream_id == _DEFAULT_STREAM:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        self.stream = self.streams.current
        self.gpu.capturing_graph = self
        self._offset = self.gpu.offset
        self._originals = {}

    def invalidate_capture(self):
        self.is_invalid = True
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    def launch_kernel(self, kernel, arguments, options):
        """Record `kernel`, and run it to obtain its output shapes. `capture_end` reverts its side effects."""
        inputs = collect_tensors(arguments, options)
        for storage in (tensor.untyped_storage() for tensor in inputs if self.gpu.contains_tensor(tensor)):
            if id(storage) not in self.pool and id(storage) not in self._originals:
                self._originals[id(storage)] = storage, storage.clone()
                self.required_storages.append(weakref.ref(storage))
        if kernel.overloadpacket in MATMUL_OPS:
            self.required_storages.append(weakref.ref(self.streams.get_workspace()))
        # CPU scalars are captured by value.
        call = tree_map_only(
            Tensor, lambda t: _TensorAddress(t) if self.gpu.contains_tensor(t) else t.clone(), (arguments, options)
        )
        input_storage_ids = {id(tensor.untyped_storage()) for tensor in inputs}
        result = self.gpu.launch_kernel(kernel, arguments, options)
        outputs = {}
        for index, tensor in enumerate(collect_tensors(result)):
            if id(storage := tensor.untyped_storage()) not in input_storage_ids:
                self.pool[id(storage)] = storage
                outputs[index] = _TensorAddress(tensor)
        self.kernels.append((kernel, call, outputs))
        return result

    def capture_end(self):
        self.gpu.capturing_graph = None
        if self.is_invalid:
            # On torch 2.11 the generator stays in capture mode (pytorch/pytorch#171263). Here, all later calls fail.
            self.gpu.sticky_error = "Offset increment outside graph capture encountered unexpectedly."
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        with _disable_interception():
            for storage, original in self._originals.values():
                storage.copy_(original)
            for storage in self.pool.values():
                storage.fill_(255)  # Reads as NaN until a replay overwrites it.
        # Capture does not advance the RNG; each replay continues from the current RNG offset.
        self.gpu.offset = self._offset
        self._originals = None

    def replay(self):
        if not all(storage() is not None for storage in self.required_storages):
            self.gpu.sticky_error = "CUDA error: an illegal memory access was encountered"
        self.gpu.raise_sticky_error()
        workspaces = dict(self.streams.workspaces)
        with _disable_interception():
            for kernel, call, outputs in self.kernels:
                arguments, options = tree_map_only(_TensorAddress, _TensorAddress.to_tensor, call)
                results = collect_tensors(self.gpu.launch_kernel(kernel, arguments, options))
                for index, address in outputs.items():
                    address.to_tensor().copy_(results[index])
        self.streams.workspaces = workspaces  # A replay allocates no cuBLAS workspace.


@contextmanager
def _disable_interception():
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.no_grad():
        yield
