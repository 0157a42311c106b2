"""After a fault in an optimized mode, a trial falls back to eager fp32 and a benchmark reports the failure."""

import time
from dataclasses import replace
from functools import cache, partial

import pytest
from torch import nn

import bench
import faults
import worker_setups
from bench.config.modes import AMP, FP32
from bench.reporting.page import render_page
from bench.runner import resuming
from bench.runner.plan import RunSettings
from simulated_gpu import H100, T4, simulate_machine

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("no_html_report", "few_replicates")]
simulated_param = partial(pytest.param, marks=pytest.mark.simulated_gpu)
SYNC_DURING_CAPTURE = "if x.is_cuda and torch.cuda.is_current_stream_capturing(): x.sum().item()"


def build_small_cnn(input_shape, outputs):
    layers = (nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Dropout(0.1))
    return nn.Sequential(*layers, nn.Linear(128, outputs))


def get_device_type(gpu_spec):
    return gpu_spec.type if gpu_spec else "cpu"


def simulate_fault(inject_fault, gpu_spec=None):
    """Return a context in which each worker calls `inject_fault(patch)` and does the minimum of timing work."""
    setups = [worker_setups.minimize_timing_work, inject_fault]
    return simulate_machine(gpu_spec, partial(worker_setups.apply_worker_setups, setups))


@pytest.fixture(scope="module")
def get_reference_losses(shared_run):
    """Return a function that returns the validation losses of a trial that starts in the reference mode."""
    build_request = resuming._build_trial_request

    def build_reference_request(*arguments):
        return replace(build_request(*arguments), use_reference_mode=True)

    @cache
    def train(gpu_spec, epochs=1):
        with pytest.MonkeyPatch.context() as patch, simulate_machine(gpu_spec):
            patch.setattr(resuming, "_build_trial_request", build_reference_request)
            result = shared_run(build_small_cnn, device=get_device_type(gpu_spec), epochs=epochs, threads=1)
        return result.curves.val_loss.tolist()

    return train


@pytest.mark.parametrize(
    "fault,reason",
    [(faults.raise_error, "injected fault"), (faults.crash_process, "crashed"), (faults.get_wrong_factor, "differ")],
    ids=["exception", "crash", "wrong value"],
)
@pytest.mark.parametrize(
    "inject_fault,gpu_spec,mode",
    [
        simulated_param(faults.inject_into_graph_replay, H100, "amp+graph", id="graph"),
        simulated_param(faults.inject_into_half_precision, H100, "amp", id="bfloat16"),
        simulated_param(faults.inject_into_half_precision, T4, "amp", id="float16"),
        simulated_param(faults.inject_into_index_select, H100, "fp32", id="index_select"),
        pytest.param(faults.inject_into_compiled_model, None, "compile", id="compile"),
        pytest.param(faults.inject_into_channels_last, None, "fp32", id="channels-last"),
        pytest.param(faults.inject_into_fused_optimizer, None, "fp32", id="fused optimizer"),
    ],
)
def test_fault_falls_back_to_reference_mode(run, get_reference_losses, inject_fault, gpu_spec, mode, fault, reason):
    expected_losses = get_reference_losses(gpu_spec)
    with simulate_machine(gpu_spec, partial(inject_fault, fault)):
        result = run(build_small_cnn, set={"mode": mode}, device=get_device_type(gpu_spec), epochs=1, threads=1)
    (row,) = result.summary.itertuples()
    assert (row.status, row.mode, row.dtype) == ("ok", "fp32", "float32")
    assert not result.failures
    assert row.fallback.endswith(f"(mode {mode})") and reason in row.fallback
    assert result.curves.val_loss.tolist() == expected_losses


@pytest.mark.simulated_gpu
def test_fallback_ignores_resume_state_of_failed_mode(run, get_reference_losses):
    expected_losses = get_reference_losses(T4, epochs=2)
    with simulate_machine(T4, worker_setups.inject_overflow_after_first_epoch):
        result = run(build_small_cnn, set="mode=amp", device="cuda", epochs=2, threads=1)
    assert "not finite in epoch 2" in result.summary.fallback[0]
    assert result.curves.val_loss.tolist() == expected_losses


def test_fallback_after_hang_includes_timeout_in_train_seconds(run, monkeypatch):
    monkeypatch.setattr("bench.runner.executors.TIMEOUT_FACTOR", 0.5)
    with simulate_machine(worker_setup=partial(faults.inject_into_fused_optimizer, faults.hang_process)):
        summary = run(build_small_cnn, epochs=1, timeout=10).summary
    assert "hung" in summary.fallback[0]
    assert summary.train_seconds[0] > 5


def test_train_seconds_includes_numerics_check(run):
    with simulate_machine(worker_setup=partial(worker_setups.delay_numerics_check, 2)):
        assert run(epochs=1).summary.train_seconds[0] > 2


def test_failed_capture_falls_back_without_affecting_next_trial(cuda, run, model_file):
    models = [model_file("synchronizing", SYNC_DURING_CAPTURE), "mlp-dropout"]
    summary = run(models, device="cuda", set="mode=amp+graph", epochs=2).summary
    assert summary["mode"].tolist() == ["fp32", "amp+graph"]
    assert (summary.test_score > 0.5).all()
    assert "cannot be captured" in summary.fallback[0]
    assert "previous error" not in summary.fallback[0]  # The original error is reported, not that of `capture_end`.


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory, make_labeled_images, write_image_directories):
    return write_image_directories(tmp_path_factory.mktemp("images") / "data", make_labeled_images())


def test_fallback_is_shown_in_terminal_and_report(cli, model_file, image_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("bench.reporting.page.render_page", render_page)  # Revert `no_html_report`.
    model = model_file("contiguous_only", "if len(x) > 2 and not x.is_contiguous(): raise ValueError('<b>no</b>')")
    options = ["--measure=accuracy", "--device=cpu", "--dataset", image_directory, "--out", tmp_path / "run"]
    status, output = cli("run", "--models", model, *options)
    notice = "contiguous_only was retrained in eager fp32"
    assert status == 0
    assert notice in output and "ValueError: <b>no</b>" in output
    header = bench.report(tmp_path / "run").read_text(encoding="utf-8").partition("</header>")[0]
    assert notice in header and "ValueError: &lt;b&gt;no" in header


def test_evaluation_fault_falls_back(run, model_file, image_directory):
    model = model_file("negating", "if len(x) > 2 and not (torch.is_grad_enabled() or x.is_contiguous()): x = -x")
    (row,) = run(model, dataset=image_directory).summary.itertuples()
    assert row.test_score == 1
    assert "outputs differ" in row.fallback


def test_predict_uses_reference_mode_after_fallback(run, model_file, image_directory):
    model = model_file("contiguous_only", "assert len(x) <= 2 or x.is_contiguous()")
    result = run(model, dataset=image_directory)
    assert "AssertionError" in result.summary.fallback[0]
    assert set(bench.predict(result.folder, image_directory / "cat", device="cpu").label) == {"cat"}


def test_fault_in_both_modes_is_reported_as_model_failure(run, model_file):
    (row,) = run(model_file("broken", "if len(x) > 2: 1 / 0"), epochs=1).summary.itertuples()
    assert row.status.startswith("failed: ZeroDivisionError")
    assert row.fallback is None


def test_unsupported_mode_does_not_fall_back(run):
    assert run(set="mode=graph", epochs=1).summary.status[0].startswith("unsupported")


@pytest.mark.simulated_gpu
def test_precision_study_excludes_fallback_trials(tmp_path, monkeypatch):
    monkeypatch.setattr("bench.studies.ablations.PRECISION_MODELS", ["linear"])
    monkeypatch.setattr("bench.studies.ablations.PRECISION_MODES", [FP32, AMP])
    monkeypatch.setattr(RunSettings, "uses_saturating_batch", False)
    with simulate_fault(partial(faults.inject_into_half_precision, faults.raise_error), H100):
        result = bench.study("precision", dataset="digits", epochs=1, out=tmp_path, quiet=True)
    assert "nothing was compared" in result.results.study.findings[0]


def time_model(run, model=build_small_cnn, **options):
    return run(model, measure="speed", **{"batch_sizes": 16, "modes": "fp32"} | options)


def get_statuses(result, mode="fp32"):
    """Return the statuses of the training and inference benchmarks of `mode`."""
    return result.throughput.status[result.throughput["mode"] == mode].tolist()


@pytest.mark.simulated_gpu
@pytest.mark.parametrize(
    "fault,reason",
    [(faults.crash_process, "crashed"), (faults.get_wrong_factor, "failed: the outputs differ")],
    ids=["crash", "wrong value"],
)
def test_faulty_benchmark_fails_without_fallback(run, fault, reason):
    with simulate_fault(partial(faults.inject_into_half_precision, fault), H100):
        result = time_model(run, device="cuda", modes="amp,fp32")
    assert [status.startswith(reason) for status in get_statuses(result, "amp")] == [True, True]
    assert get_statuses(result, "fp32") == ["ok", "ok"]
    assert result.throughput.samples_per_s.notna().tolist() == [False, True, False, True]
    assert result.failures


@pytest.mark.parametrize(
    "gpu_spec",
    [
        pytest.param(None, marks=pytest.mark.cuda, id="real"),
        simulated_param(H100, id="h100"),
        simulated_param(T4, id="t4"),
    ],
)
def test_failed_capture_does_not_affect_other_benchmarks(gpu_spec, run, model_file):
    with simulate_machine(gpu_spec, worker_setups.minimize_timing_work):
        result = time_model(run, model_file("synchronizing", SYNC_DURING_CAPTURE), device="cuda", modes="graph,fp32")
    assert ["cannot be captured" in status for status in get_statuses(result, "graph")] == [True, True]
    assert get_statuses(result, "fp32") == ["ok", "ok"]
    assert not result.failures


def test_benchmark_is_retried_in_isolation_after_process_corruption(run, model_file):
    # The training benchmark sets a global flag that makes the inference benchmark in the same process fail.
    set_flag = "torch.is_corrupt = getattr(torch, 'is_corrupt', False) or (torch.is_grad_enabled() and len(x) > 2)"
    model = model_file("corrupting", f"{set_flag}; assert torch.is_grad_enabled() or not torch.is_corrupt")
    with simulate_machine(worker_setup=worker_setups.minimize_timing_work):
        assert get_statuses(time_model(run, model)) == ["ok", "ok"]


def test_reference_workload_crash_does_not_fail_benchmarks(run):
    with simulate_fault(worker_setups.inject_crash_into_dense_reference):
        result = time_model(run)
    assert get_statuses(result) == ["ok", "ok"]
    timings = [timing for benchmark in result.results.cases.values() for timing in benchmark.rounds]
    assert {tuple(timing.references) for timing in timings} == {("convolution", "memory", "interpreter")}


@pytest.mark.parametrize("fault", [faults.raise_error, faults.crash_process], ids=["exception", "crash"])
def test_peak_flops_failure_does_not_fail_benchmarks(run, fault):
    with simulate_fault(partial(faults.inject_into_matmul, fault, matrix_size=1024)):
        result = time_model(run)
    assert get_statuses(result) == ["ok", "ok"]
    assert result.throughput.share_of_peak.isna().all()
    for benchmark in result.results.cases.values():
        assert "peak FLOP/s in float32 was not measured" in benchmark.notes[-1]


def test_gate_rejects_wrong_gradients(gate):
    with (
        simulate_fault(partial(faults.inject_into_channels_last, faults.get_wrong_factor)),
        pytest.raises(pytest.fail.Exception, match=r"compared nothing: .*the gradients of layer 0 differ"),
    ):
        gate.model(build_small_cnn, against=build_small_cnn, input_shape=(1, 8, 8), outputs=10, device="cpu")
    # The fixture fails a test that completes no comparison.
    gate(lambda: None, against=lambda: time.sleep(0.001), device="cpu", budget=0)
