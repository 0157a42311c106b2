"""A temporary Git repository that contains a registry model, with optional faults injected into one layer."""

import subprocess
from pathlib import Path

from bench.registry.lookup import get_model_registry

FAULT_LAYERS = {"mlp": "4", "cnn": "second.0"}  # The submodule of each model that receives the faults.
_FAULT_TEMPLATE = """

import time as _time
from dataclasses import replace as _replace

import torch as _torch
from torch.optim.optimizer import register_optimizer_step_post_hook as _register_step_hook

SLOWDOWN = {slowdown}  # Fraction of the step time, from the start of the forward pass to the end of the update.
EXTRA_BYTES = {extra_bytes}
GRAPH_BREAK = {graph_break}
_build_original = {entry}.build


def build_with_faults(input_shape, outputs):
    model = _build_original(input_shape, outputs)
    timing = dict(start=0.0, end=0.0, last_delay=0.0, delay=0.0)

    def record_start(*_):
        if not _torch.compiler.is_compiling():
            last_step = max(timing["end"] - timing["start"] - timing["last_delay"], 0)
            timing.update(start=_time.perf_counter(), delay=SLOWDOWN * min(last_step, 1))

    def record_end(*_):
        if not _torch.compiler.is_compiling():
            timing["end"] = _time.perf_counter()

    def apply_faults(*_):
        if GRAPH_BREAK:
            _torch._dynamo.graph_break()
        if not _torch.compiler.is_compiling():
            deadline = _time.perf_counter() + timing["delay"]
            while _time.perf_counter() < deadline:
                pass
            timing["last_delay"] = timing["delay"]

    layer = model.get_submodule("{layer}")
    layer.register_buffer("extra_memory", _torch.zeros(EXTRA_BYTES // 4), persistent=False)
    layer.register_forward_hook(apply_faults)
    model.register_forward_pre_hook(record_start)
    model.register_forward_hook(record_end)
    # The hook is global, so it must ignore the model copy that is timed for inference.
    _register_step_hook(lambda *_: model.training and record_end())
    return model


{entry} = _replace({entry}, build=build_with_faults)
"""


class FaultInjectionRepo:
    def __init__(self, directory: Path, model: str) -> None:
        self.directory = directory
        self.model = model
        self.reference = f"{directory / 'net.py'}:build_with_faults"
        directory.mkdir(parents=True)
        self.run_git("init")
        self.inject_faults()
        self.commit_model("Add the model")

    def inject_faults(self, slowdown: float = 0.0, extra_bytes: int = 0, graph_break: bool = False) -> None:
        source = get_model_registry()[self.model].files[0].read_text()
        fault_source = _FAULT_TEMPLATE.format(
            slowdown=slowdown,
            extra_bytes=extra_bytes,
            graph_break=graph_break,
            layer=FAULT_LAYERS[self.model],
            entry=self.model.upper(),
        )
        (self.directory / "net.py").write_text(source + fault_source)

    def commit_model(self, subject: str) -> None:
        self.run_git("add", "net.py")
        self.run_git(
            "-c", "user.name=bench", "-c", "user.email=bench@example.com", "commit", "--allow-empty", "-m", subject
        )

    def run_git(self, *arguments: str) -> None:
        subprocess.run(["git", *arguments], cwd=self.directory, check=True, capture_output=True)
