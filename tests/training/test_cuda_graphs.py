"""CUDA graph capture, on the simulated GPUs and on a real GPU if one is available."""

import gc
import random

import pytest
import torch
from torch import nn

from bench.errors import OptimizedModeError
from bench.training import cuda_graphs, optimizers
from bench.training.cuda_graphs import CaptureError, capture_graph, capture_step
from bench.training.numerics import check_step
from simulated_gpu import H100, simulate_gpu
from steps import make_step, make_test_workload

pytestmark = pytest.mark.integration
AUGMENTATIONS = {"warp": 0.1, "jitter": 0.2, "cutout": 0.3}


def make_graph_workload(device, phase):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(), nn.Linear(16, 4))
    return make_test_workload(model, (8,), 4, phase, "amp+graph", 8, device)


@pytest.fixture
def float16_amp(monkeypatch):
    monkeypatch.setattr("bench.device.get_amp_dtype", lambda device: torch.float16)


def test_captured_call_keeps_its_tensors_allocated(cuda):
    run_inference, run_train_step = (make_graph_workload(cuda, phase).call for phase in ("inference", "train"))
    expected = run_inference().clone()
    gc.collect()
    torch.cuda.empty_cache()
    # These tensors would reuse any memory that was freed although a graph still addresses it.
    sentinels = [torch.full((size,), torch.nan, device=cuda) for size in (4, 16, 64, 128) for _ in range(50)]
    run_train_step()
    assert torch.equal(run_inference(), expected)
    assert all(tensor.isnan().all() for tensor in sentinels)


@pytest.mark.filterwarnings("error:.*capturable")
@pytest.mark.parametrize(
    "model_name,recipe_overrides",
    [("mlp", {}), ("mlp", {"optimizer": "sgd", "momentum": 0.9}), ("cnn", AUGMENTATIONS)],
    ids=["mlp", "mlp with sgd", "cnn with augmentations"],
)
def test_replay_matches_eager_step_without_host_sync(cuda, model_name, recipe_overrides):
    eager_step = make_step(model_name, "amp", cuda, **recipe_overrides)
    graph_step = make_step(model_name, "amp+graph", cuda, **recipe_overrides)
    for optimizer in (*eager_step.optimizers.optimizers, *graph_step.optimizers.optimizers):
        optimizer._warned_capturable_if_run_uncaptured = False  # torch disables this warning by default.
    check_step(graph_step)
    replay = capture_step(graph_step)
    # `check_step` and `capture_step` must not modify the initial state.
    torch.testing.assert_close(graph_step.get_state_tensors(), eager_step.get_state_tensors(), atol=0, rtol=0)
    for step_fn in (eager_step, replay):
        torch.manual_seed(1)
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in range(3):
                step_fn()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert graph_step.step_index.item() == 3
    assert graph_step.loss_sum.item() == pytest.approx(eager_step.loss_sum.item(), rel=0.01)


def test_replay_skips_update_after_gradient_overflow(cuda, float16_amp):
    step = make_step("cnn", "amp+graph", cuda)
    replay = capture_step(step)
    step.get_state_tensors()["scaler.scale"].fill_(2.0**60)
    state_before = step.clone_state()
    replay()
    state_after = step.clone_state()
    names = [name for name in state_before if name.startswith("optimizer") or name.endswith(("weight", "bias"))]
    torch.testing.assert_close([state_after[name] for name in names], [state_before[name] for name in names])
    assert state_after["scaler.scale"].item() == 2.0**59


def test_muon_unscales_gradients(cuda, float16_amp):
    momentum_norms = {}
    for mode in ("fp32", "amp"):
        step = make_step("cnn", mode, cuda)
        if mode == "amp":
            step.get_state_tensors()["scaler.scale"].fill_(256)
        step()
        momentum_norms[mode] = step.get_state_tensors()["optimizer.0.0.momentum_buffer"].norm().item()
    assert momentum_norms["amp"] == pytest.approx(momentum_norms["fp32"], rel=0.1)


def test_muon_uses_multiple_streams_only_during_capture(cuda, monkeypatch):
    streams = []
    orthogonalize_matrix = optimizers.orthogonalize_matrix

    def record_stream(matrix):
        streams.append(torch.cuda.current_stream())
        return orthogonalize_matrix(matrix)

    monkeypatch.setattr(optimizers, "orthogonalize_matrix", record_stream)
    step = make_step("cnn", "amp+graph", cuda)
    step()
    assert len(set(streams)) == 1
    muon_weight_count = len(step.optimizers.optimizers[0].state)
    calls_per_step = len(streams)
    capture_graph(step, step.model)
    assert len(set(streams[-calls_per_step:])) == muon_weight_count


def test_graph_stays_valid_after_stream_reuse(cuda):
    """torch has a pool of 32 streams, and torch.compile clears the cuBLAS workspaces of all streams."""
    run_inference = make_graph_workload(cuda, "inference").call
    expected = run_inference().clone()
    model = nn.Linear(8, 4).to(cuda).requires_grad_(False)
    inputs = torch.ones(8, 8, device=cuda)
    for _ in range(33):
        capture_graph(lambda: model(inputs), model)
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    assert torch.equal(run_inference(), expected)


class SideEffectModel(nn.Linear):
    """A linear model that calls `side_effect(model, images)` in each forward pass."""

    def __init__(self, side_effect):
        super().__init__(192, 4)
        self.side_effect = side_effect
        self.call_count = 0
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, images):
        self.side_effect(self, images)
        return super().forward(images.flatten(1))


@pytest.mark.parametrize(
    "side_effect,message",
    [
        (lambda model, images: images.sum().item(), "synchronizing"),
        (lambda model, images: torch.ones(2).to(images.device), "synchronizing"),
        (lambda model, images: torch.rand(()) < 0.01, "a random generator"),
        (lambda model, images: random.random(), "a random generator"),
        (lambda model, images: setattr(model, "call_count", model.call_count + 1), "model.call_count"),
        (lambda model, images: setattr(model, "mean", model.mean + images.mean()), "address of model.mean"),
    ],
    ids=["device read", "host copy", "torch rng", "python rng", "counter", "reassigned buffer"],
)
def test_host_side_effect_is_rejected_before_capture(cuda, side_effect, message):
    with pytest.raises(CaptureError, match=message):
        capture_step(make_step("mlp", "graph", cuda, SideEffectModel(side_effect), optimizer="sgd"))
    # After a failure during capture, this second capture would raise.
    capture_step(make_step("mlp", "graph", cuda, SideEffectModel(lambda model, images: None), optimizer="sgd"))


@pytest.mark.simulated_gpu
@pytest.mark.parametrize("model_name", ["mlp", "cnn"])  # The MLP's dropout must not widen the tolerance.
def test_replay_mismatch_raises(monkeypatch, model_name):
    def capture_with_constant_batch(step, model):
        return capture_graph(lambda: (step.step_index.zero_(), step()), model)

    monkeypatch.setattr(cuda_graphs, "capture_graph", capture_with_constant_batch)
    with simulate_gpu(H100) as gpu:
        step = make_step(model_name, "graph", gpu.device)
        with pytest.raises(OptimizedModeError, match="differ from those of the same step without a CUDA graph"):
            capture_step(step)
