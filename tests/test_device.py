"""Device selection, precision selection and the global torch settings."""

from contextlib import contextmanager

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

import bench
from bench.config.modes import AMP
from bench.device import CPU, count_usable_cores, get_amp_dtype, resolve_device, resolve_mode_dtype, use_worker_settings
from bench.errors import UnsupportedError
from bench.recipes.resolution import select_training_mode
from simulated_gpu import H100, MAC, simulate_gpu, simulate_machine

CUDA = torch.device("cuda:0")
GPU_PARAMS = [
    pytest.param(None, id="real", marks=pytest.mark.cuda),
    pytest.param(H100, id="h100", marks=pytest.mark.simulated_gpu),
]
pytestmark = pytest.mark.usefixtures("few_replicates")


def get_fp32_precisions():
    backends = torch.backends
    return [backend.fp32_precision for backend in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)]


def build_tf32_rejecting_model(input_shape, outputs):
    """Build a model whose forward pass raises AssertionError on a GPU unless TF32 is disabled."""

    def assert_tf32_disabled(model, inputs):
        if inputs[0].is_cuda:
            assert get_fp32_precisions() == ["ieee"] * 3
            assert not torch.backends.cudnn.allow_tf32 and not torch.backends.cuda.matmul.allow_tf32

    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(72, outputs))
    model.register_forward_pre_hook(assert_tf32_disabled)
    return model


@contextmanager
def assert_backend_settings_restored():
    original_settings = get_fp32_precisions(), torch.backends.cudnn.benchmark
    yield
    assert (get_fp32_precisions(), torch.backends.cudnn.benchmark) == original_settings


@pytest.mark.parametrize("gpu_spec", GPU_PARAMS)
def test_run_and_predict_disable_tf32(gpu_spec, run, tmp_path, no_html_report):
    Image.new("L", (8, 8)).save(tmp_path / "blank.png")
    with assert_backend_settings_restored(), simulate_machine(gpu_spec):
        result = run(build_tf32_rejecting_model, device="cuda", epochs=1)
        assert not result.failures
        assert len(bench.predict(result.folder, tmp_path / "blank.png", build_tf32_rejecting_model)) == 1


@pytest.mark.integration
@pytest.mark.parametrize("gpu_spec", GPU_PARAMS)
def test_model_gate_disables_tf32(gpu_spec, gate):
    build = build_tf32_rejecting_model
    with assert_backend_settings_restored(), simulate_machine(gpu_spec):
        gate.model(build, against=build, input_shape=(1, 8, 8), outputs=10, limit=1e12, budget=0)


@pytest.mark.integration
@pytest.mark.parametrize("gpu_spec", GPU_PARAMS)
def test_callable_gate_applies_worker_settings(gpu_spec, gate):
    benchmark_flags = set()
    with assert_backend_settings_restored(), simulate_machine(gpu_spec):
        model = build_tf32_rejecting_model(None, 10).cuda()
        images = torch.zeros(1, 1, 8, 8, device="cuda")
        gate(
            lambda: model(images),
            against=lambda: benchmark_flags.add(torch.backends.cudnn.benchmark),
            limit=1e12,
            budget=0,
        )
    assert benchmark_flags == {True}


SETTING_MUTATORS = [
    lambda: torch.set_float32_matmul_precision("high"),
    lambda: torch.set_float32_matmul_precision("medium"),
    lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    lambda: setattr(torch.backends.cudnn, "allow_tf32", False),
    lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee"),
    lambda: torch.set_num_threads(3),
]


@given(st.lists(st.sampled_from(SETTING_MUTATORS), max_size=3))
def test_worker_settings_restore_caller_settings(mutators):
    def read_settings():
        return get_fp32_precisions(), torch.backends.mkldnn.matmul.fp32_precision, torch.get_num_threads()

    with use_worker_settings(CPU):  # The outer context reverts the changes of this test.
        for mutate_setting in mutators:
            mutate_setting()
        caller_settings = read_settings()
        with use_worker_settings(CPU):
            assert get_fp32_precisions() == ["ieee"] * 3
            assert torch.get_float32_matmul_precision() == "highest"
        assert read_settings() == caller_settings


def test_legacy_tf32_flags_are_readable_after_restore():
    with use_worker_settings(CPU):
        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.allow_tf32 = True
        with use_worker_settings(CPU):
            pass
        assert torch.get_float32_matmul_precision() == "high"
        assert torch.backends.cudnn.allow_tf32


@pytest.mark.simulated_gpu
@pytest.mark.parametrize("gpu_spec", [H100, MAC], ids=["h100", "mac"])
def test_auto_device_selects_gpu(gpu_spec):
    with simulate_gpu(gpu_spec):
        assert resolve_device("auto").type == gpu_spec.type


def test_auto_device_skips_gpu_without_kernels(monkeypatch):
    def raise_missing_kernel_error(*_, **__):
        raise RuntimeError("no kernel image is available")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", raise_missing_kernel_error)
    assert resolve_device("auto") == CPU


@pytest.mark.parametrize(
    "capability,dtype,mode",
    [((9, 0), torch.bfloat16, "amp+graph"), ((7, 5), torch.float16, "amp+graph"), ((6, 1), None, "graph")],
)
def test_gpu_precision_depends_on_compute_capability(monkeypatch, capability, dtype, mode):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert get_amp_dtype(CUDA) == dtype
    assert select_training_mode(bench.Recipe(), CUDA, total_steps=900, flops_per_sample=10**7).name == mode


@pytest.mark.parametrize(
    "has_instructions,has_onednn_support,mode", [(True, True, "amp"), (True, False, "fp32"), (False, True, "fp32")]
)
def test_cpu_amp_requires_native_bfloat16(monkeypatch, has_instructions, has_onednn_support, mode):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_instructions})
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: has_onednn_support)
    assert select_training_mode(bench.Recipe(), CPU, total_steps=900, flops_per_sample=10**7).name == mode


def test_amp_without_native_half_precision_raises(monkeypatch):
    monkeypatch.setattr("bench.device.get_amp_dtype", lambda _: None)
    with pytest.raises(UnsupportedError, match="no native half precision"):
        resolve_mode_dtype(AMP, CPU)


def test_core_count_respects_cpu_quota(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # joblib uses the minimum of this, the quota and the CPU affinity.
    assert count_usable_cores() == 1
