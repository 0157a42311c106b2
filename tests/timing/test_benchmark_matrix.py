import os
import platform

import pandas as pd
import pytest

from bench.cli.terminal import print_run
from bench.timing.targets import REFERENCE_WORKLOADS

pytestmark = pytest.mark.integration

GRAPH_BREAK_MODEL_SOURCE = """
import torch
from torch import nn

class Net(nn.Linear):
    def forward(self, images):
        images = images * 2
        torch._dynamo.graph_break()
        return super().forward(images.flatten(1))

def build(input_shape, outputs):
    return Net(64, outputs)
"""
# Each forward pass of a timed batch logs its process ID, model name and phase.
LOGGING_MODEL_TEMPLATE = """
import os, time
from torch import nn

class Net(nn.Linear):
    def forward(self, images):
        if len(images) == 128:
            with open({log_path!r}, "a") as log_file:
                print(os.getpid(), {name!r}, self.training, file=log_file)
            time.sleep(0.005)
        return super().forward(images.flatten(1))

def build(input_shape, outputs):
    return Net(64, outputs)
"""


@pytest.fixture(scope="module")
def fp32_rows(digits_run):
    return digits_run.throughput.query("mode == 'fp32'")


def test_matrix_has_row_per_model_phase_and_mode(digits_run):
    assert digits_run.throughput["mode"].value_counts().to_dict() == {"fp32": 4, "graph": 4}


def test_throughput_is_inside_confidence_interval(fp32_rows):
    assert ((fp32_rows.ci_low < fp32_rows.samples_per_s) & (fp32_rows.samples_per_s < fp32_rows.ci_high)).all()


def test_latency_percentiles_are_ordered(fp32_rows):
    assert (fp32_rows.latency_p50_ms <= fp32_rows.latency_p95_ms).all()
    assert (fp32_rows.latency_p95_ms <= fp32_rows.latency_p99_ms).all()


@pytest.mark.parametrize("column", ["peak_memory_bytes", "flops_per_s", "share_of_peak"])
def test_resource_usage_is_measured(fp32_rows, column):
    assert (fp32_rows[column] > 0).all()


def test_benchmarks_have_several_replicates(fp32_rows):
    assert (fp32_rows.rounds >= 3).all()


def test_replicates_store_reference_timings(digits_run):
    replicates = [replicate for benchmark in digits_run.results.cases.values() for replicate in benchmark.rounds]
    assert {frozenset(replicate.references) for replicate in replicates} == {frozenset(REFERENCE_WORKLOADS)}


def test_unsupported_mode_is_reported_without_failure(digits_run):
    graph_rows = digits_run.throughput.query("mode == 'graph'")
    assert graph_rows.status.str.contains("NVIDIA").all()
    assert graph_rows.samples_per_s.isna().all()
    assert not digits_run.failures


def test_memory_format_is_recorded(fp32_rows):
    assert set(fp32_rows.query("model == 'cnn'").memory_format) == {"channels_last"}


def test_thread_count_is_recorded(digits_run, fp32_rows):
    assert set(fp32_rows.threads) == {digits_run.results.environment.threads}


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_report_states_allocator_settings(digits_run, fp32_rows):
    assert fp32_rows.allocator.iloc[0] in digits_run.report.read_text(encoding="utf-8")


def test_each_replicate_uses_new_process(run_timing, model_file, tmp_path):
    log_path = tmp_path / "pids"
    log_pid = f"self.logged = getattr(self, 'logged', 0) or open({str(log_path)!r}, 'a').write(f'{{os.getpid()}} ')"
    result = run_timing(model_file("logger", log_pid))
    worker_pids = set(log_path.read_text().split()) - {str(os.getpid())}
    assert len(worker_pids) == result.throughput.rounds[0] + 1  # One more worker computes the model statistics.


@pytest.mark.parametrize(
    "fault,expected_status",
    [
        ("os.abort()", "crashed"),
        ("time.sleep(60)", "hung"),
        ("torch.empty(10**15)", "out of memory"),
        ("1 / 0", "failed"),
    ],
)
def test_failed_benchmark_does_not_stop_others(run_timing, model_file, fault, expected_status):
    result = run_timing(model_file("faulty", f"if len(x) == 16 and self.training: {fault}"), batch_sizes=16, timeout=3)
    train_status, inference_status = result.throughput.status
    assert train_status.startswith(expected_status)
    assert inference_status == "ok"
    assert result.failures


def test_batch_norm_training_at_batch_size_one_is_unsupported(run_timing):
    result = run_timing("cnn", batch_sizes=1)
    train_status, inference_status = result.throughput.status
    assert train_status.startswith("unsupported")
    assert inference_status == "ok"
    assert not result.failures


@pytest.fixture(scope="module")
def compiled_run(run_timing, tmp_path_factory):
    """A run that times and trains a model with one graph break, starting with an empty compile cache."""
    directory = tmp_path_factory.mktemp("compile")
    model_path = directory / "graph_break.py"
    model_path.write_text(GRAPH_BREAK_MODEL_SOURCE)
    options = {"measure": "speed,accuracy", "modes": "fp32,compile", "set": "mode=compile", "epochs": 1}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(directory / "inductor"))
        return run_timing(f"{model_path}:build", **options)


@pytest.mark.slow
class TestCompiledRun:
    @pytest.fixture
    def compiled_rows(self, compiled_run):
        return compiled_run.throughput.query("mode == 'compile'").set_index("phase")

    def test_both_phases_compile(self, compiled_rows):
        assert compiled_rows.status.tolist() == ["ok", "ok"]
        assert (compiled_rows.compile_seconds > 0).all()

    def test_cold_cache_is_reported(self, compiled_rows):
        assert compiled_rows.compile_cache["train"] == "cold"

    def test_graph_breaks_are_counted(self, compiled_rows):
        assert compiled_rows.graph_breaks.tolist() == [1, 1]

    def test_output_matches_eager_mode(self, compiled_rows):
        assert compiled_rows.output_error["inference"] < 1e-5

    def test_break_even_steps_are_reported(self, compiled_rows):
        assert compiled_rows.break_even_steps.notna().all()

    def test_trial_trains_in_compile_mode(self, compiled_run):
        assert (compiled_run.summary.status[0], compiled_run.summary["mode"][0]) == ("ok", "compile")

    def test_checkpoint_keys_have_no_compile_prefix(self, compiled_run):
        checkpoint_path = compiled_run.folder / "checkpoints" / "graph_break-seed0.safetensors"
        assert b"_orig_mod" not in checkpoint_path.read_bytes()

    def test_csv_speedup_equals_throughput_ratio(self, compiled_run):
        rows = pd.read_csv(compiled_run.folder / "throughput.csv").query("phase == 'inference'")
        eager, compiled = rows.itertuples()
        assert compiled.speedup == pytest.approx(compiled.samples_per_s / eager.samples_per_s, rel=1e-4)
        assert compiled.speedup_low < compiled.speedup < compiled.speedup_high

    def test_terminal_shows_speedup(self, compiled_run, compiled_rows, capsys):
        print_run(compiled_run)
        assert f"{compiled_rows.speedup['inference']:.2f}" in capsys.readouterr().out


def test_disabled_compiler_is_detected(run_timing, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    assert run_timing(modes="compile").throughput.status.str.contains("compiled nothing").tolist() == [True, True]


def test_recompilation_during_timing_fails_benchmark(run_timing, model_file):
    # Dynamo guards on the value of `self.calls`, which changes in every call.
    forward = "self.calls = getattr(self, 'calls', '') + 'x'; x = x.flatten(len(self.calls) // 999 + 1)"
    statuses = run_timing(model_file("recompiling", forward), modes="compile").throughput.status
    assert statuses.str.contains("recompile").tolist() == [True, True]


@pytest.fixture(scope="module")
def call_log(run_timing, tmp_path_factory):
    """One row per timed forward pass of the models `a` and `b`, in call order."""
    directory = tmp_path_factory.mktemp("interleaving")
    log_path = directory / "calls.log"
    for name in "ab":
        (directory / f"{name}.py").write_text(LOGGING_MODEL_TEMPLATE.format(log_path=str(log_path), name=name))
    run_timing([f"{directory / name}.py:build" for name in "ab"], time_budget=0.9)
    return pd.read_csv(log_path, sep=" ", names=["pid", "model", "training"])


def test_each_replicate_starts_every_model(call_log):
    assert call_log.drop_duplicates("pid").model.tolist() == ["a", "b", "a", "b"]


def test_benchmark_order_rotates_between_replicates(call_log):
    assert call_log.drop_duplicates("pid").query("model == 'a'").training.tolist() == [True, False]


def test_benchmarks_are_interleaved_within_replicate(call_log):
    for replicate_pids in call_log.pid.unique().reshape(2, 2):
        benchmark_ids = call_log[call_log.pid.isin(replicate_pids)].groupby(["model", "training"]).ngroup()
        block_counts = benchmark_ids[benchmark_ids != benchmark_ids.shift()].value_counts()
        assert (block_counts >= 4).all()  # The first calls, the warmup, and at least two timed blocks.


def test_cli_times_only_requested_phase(cli, tmp_path, few_replicates, no_html_report):
    options = ["--measure=speed", "--phases=inference", "--modes=fp32", "--device=cpu", "--dataset=digits"]
    status, output = cli("run", "--models=linear", *options, "--out", tmp_path / "run")
    assert status == 0
    assert pd.read_csv(tmp_path / "run" / "throughput.csv").phase.tolist() == ["inference"]
    assert " ms" in output


def test_setup_time_is_excluded_from_budget(run_timing, model_file):
    model = model_file("slow_setup", "if len(x) == 128 and not hasattr(self, 'warm'): self.warm = time.sleep(1.2)")
    result = run_timing(model, phases="inference", time_budget=1, min_replicates=1)
    assert result.throughput.rounds.tolist() == [2]


def test_sweep_times_only_fields_that_affect_step_time(run_timing):
    rows = run_timing(set={"optimizer": ["adamw", "sgd"], "lr": [0.1, 0.2]}).throughput
    assert rows.query("phase == 'train'").setting.tolist() == ["optimizer=adamw", "optimizer=sgd"]
    assert len(rows) == 3
