"""Compiler initialization, run once by the fork server. It would otherwise take two seconds in each worker."""

import gc
import importlib

import torch

# device_count() queries NVML and is fork-safe. Importing Inductor may initialize CUDA, which is not.
if not torch.cuda.device_count():
    importlib.import_module("torch._inductor.compile_fx")
    torch.compiler.list_backends()  # This imports the backends, as the first `torch.compile` call would.
    codecache = importlib.import_module("torch._inductor.codecache")
    codecache.torch_key()  # torch_key() and triton_key() compute and cache hashes of the library sources.
    codecache.triton_key()
    gc.freeze()
