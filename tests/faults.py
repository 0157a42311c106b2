"""Fault injection for a worker's optimized modes. Each injector patches a torch function that only one mode uses.

A fault is a function that raises, crashes, hangs, or returns a factor that corrupts the result.
"""

import os
import time

import torch
from torch.nn import functional

from simulated_gpu.graphs import FakeCudaGraph


def raise_error():
    raise RuntimeError("injected fault")


def crash_process():
    os._exit(9) if os.name == "nt" else os.abort()


def hang_process():
    time.sleep(600)


def get_wrong_factor():
    """Return a factor that corrupts the result without raising an error."""
    return 3.0


def get_infinite_factor():
    return torch.inf


def inject_into_graph_replay(fault, patch):
    original_replay = FakeCudaGraph.replay
    patch.setattr(FakeCudaGraph, "replay", lambda graph: [original_replay(graph) for _ in range(int(fault()))])


def inject_into_compiled_model(fault, patch):
    def compile_with_fault(model, **options):
        def call_model(inputs):
            torch._dynamo.utils.counters["stats"]["unique_graphs"] += 1
            return model(inputs) * fault()

        return call_model

    patch.setattr(torch, "compile", compile_with_fault)


def inject_into_channels_last(fault, patch):
    """Inject `fault` into the backward pass, as on MPS. Probe batches of up to two samples are not affected."""
    original_conv2d = functional.conv2d

    def conv2d(images, *arguments):
        features = original_conv2d(images, *arguments)
        if len(images) > 2 and features.requires_grad and not features.is_contiguous():
            features.register_hook(lambda gradient: gradient * fault())
        return features

    patch.setattr(functional, "conv2d", conv2d)


def inject_into_fused_optimizer(fault, patch):
    original_update = torch._fused_adamw_
    patch.setattr(
        torch, "_fused_adamw_", lambda *lists, lr, **options: original_update(*lists, lr=lr * fault(), **options)
    )


def inject_into_half_precision(fault, patch, after_calls=0):
    original_linear = functional.linear
    call_counter = iter(range(10**9))

    def linear(*arguments):
        outputs = original_linear(*arguments)
        return outputs * fault() if outputs.dtype != torch.float32 and next(call_counter) >= after_calls else outputs

    patch.setattr(functional, "linear", linear)


def inject_into_index_select(fault, patch):
    original_index_select = torch.Tensor.index_select

    def index_select(source, dimension, index):
        selected = original_index_select(source, dimension, index)
        return selected * int(fault()) if source.is_cuda and source.dtype == torch.uint8 else selected

    patch.setattr(torch.Tensor, "index_select", index_select)


def inject_into_matmul(fault, patch, matrix_size):
    """Inject `fault` into the matrix multiplication with `matrix_size` rows that measures peak FLOP/s."""
    original_mm = torch.mm
    patch.setattr(torch, "mm", lambda a, b, out: fault() if len(a) == matrix_size else original_mm(a, b, out=out))
