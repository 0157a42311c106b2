"""Fakes for torch.cuda and for the observable behavior of torch.compile."""

from contextlib import nullcontext

import torch
from torch._dynamo.utils import counters

from simulated_gpu.graphs import FakeCudaGraph, StreamPool


def install_patches(gpu, patch):
    gpu_spec = gpu.spec
    streams = StreamPool(gpu)
    gpu.kernel_hooks.append(streams.allocate_matmul_workspace)

    def reset_peak_memory(device=None):
        gpu.peak_bytes = gpu.allocated_bytes

    def synchronize(device=None):
        gpu.raise_sticky_error()
        if gpu.capturing_graph:
            gpu.capturing_graph.invalidate_capture()

    functions = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "set_device": lambda device: None,
        "device": lambda device: nullcontext(),
        "get_device_name": lambda device=None: gpu_spec.name,
        "get_device_capability": lambda device=None: gpu_spec.capability,
        "is_bf16_supported": lambda including_emulation=True: including_emulation or gpu_spec.capability >= (8, 0),
        "synchronize": synchronize,
        "empty_cache": lambda: None,
        "mem_get_info": lambda device=None: (gpu_spec.memory - gpu.allocated_bytes, gpu_spec.memory),
        "memory_allocated": lambda device=None: gpu.allocated_bytes,
        "memory_reserved": lambda device=None: gpu.peak_bytes,
        "max_memory_allocated": lambda device=None: gpu.peak_bytes,
        "reset_peak_memory_stats": reset_peak_memory,
        "manual_seed_all": gpu.manual_seed,
        "get_rng_state": gpu.get_rng_state,
        "set_rng_state": gpu.set_rng_state,
        "get_sync_debug_mode": lambda: gpu.sync_debug_mode,
        "set_sync_debug_mode": lambda mode: setattr(gpu, "sync_debug_mode", mode),
        "Stream": streams.create_stream,
        "stream": streams.use_stream,
        "current_stream": lambda device=None: streams.current,
        "is_current_stream_capturing": lambda: streams.current.is_capturing(),
        "CUDAGraph": lambda: FakeCudaGraph(streams),
        "graph": streams.capture_graph,
    }
    for name, function in functions.items():
        patch.setattr(torch.cuda, name, function)
    patch.setattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: streams.workspaces.clear(), raising=False)
    patch.setattr(torch.backends.cudnn, "is_acceptable", lambda tensor: False)
    patch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: torch.device("cuda"))
    patch.setattr(torch.accelerator, "current_stream", lambda device=None: streams.current)
    patch.setattr(torch, "compile", lambda model, dynamic, mode: _FakeCompiledModel(model, mode, streams))
    patch.setattr(torch.compiler, "cudagraph_mark_step_begin", lambda: None)
    patch.setattr(torch.compiler, "reset", lambda: None)


class _FakeCompiledModel:
    """Runs the model eagerly, because Inductor cannot target a simulated GPU. CPU tests use the real compiler."""

    def __init__(self, model, mode, streams):
        self.model = model
        self.streams = streams
        self.uses_cuda_graphs = mode in ("reduce-overhead", "max-autotune")
        self.guards = set()
        self.outputs = None

    def __call__(self, inputs):
        guard = (inputs.shape, inputs.stride(), inputs.dtype, self.model.training, torch.is_grad_enabled())
        if guard not in self.guards:
            self.guards.add(guard)
            counters["stats"]["unique_graphs"] += 1
            if self.uses_cuda_graphs:  # torch/_inductor/cudagraph_trees.py clears the workspaces around each capture.
                self.streams.workspaces.clear()
        if self.uses_cuda_graphs and self.outputs is not None:
            self.outputs.fill_(torch.nan)  # A replay overwrites the previous outputs.
        outputs = self.model(inputs)
        self.outputs = outputs.data
        return outputs
