"""End-to-end tests of the commands on each type of GPU."""

import io
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import pandas as pd
import pytest
from PIL import Image
from sklearn.datasets import load_digits

import bench
import device_models
import worker_setups
from bench.cli.main import main
from bench.config.modes import MODES
from bench.config.parsing import parse_options
from bench.device import resolve_device
from bench.recipes.resolution import scale_recipe_to_dataset, select_training_mode
from bench.runner.planning import plan_run
from bench.workers import startup
from simulated_gpu import H100, MAC, T4, simulate_gpu, simulate_machine
from simulated_gpu.device import GpuSpec

CUDA_MODES = {"fp32", "amp", "amp+compile", "amp+graph"}
simulated_param = partial(pytest.param, marks=pytest.mark.simulated_gpu)
pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("single_replicate")]


class GpuDefaults(NamedTuple):
    """The expected default choices of `bench run` on a GPU."""

    gpu_spec: GpuSpec
    timed_modes: set[str]
    training_mode: str
    dtype: str


def use_single_replicate(patch):
    patch.setattr("bench.timing.sampling.MAX_REPLICATES", 1)  # Each replicate starts new workers.


@pytest.fixture
def single_replicate(few_replicates, monkeypatch):
    use_single_replicate(monkeypatch)


@contextmanager
def simulate_with_host_start_method(gpu_spec, *setups):
    """Simulate `gpu_spec` and apply `setups` in each worker. Fork if possible, because a spawned worker imports torch.

    `test_tabular_model_trains_and_predicts` covers the spawned workers that MPS requires.
    """
    start_method = startup.get_start_method()
    worker_setup = partial(
        worker_setups.apply_worker_setups, (partial(worker_setups.install_simulated_gpu, gpu_spec), *setups)
    )
    with simulate_machine(worker_setup=worker_setup), simulate_gpu(gpu_spec), pytest.MonkeyPatch.context() as patch:
        patch.setattr(startup, "get_start_method", lambda: start_method)
        yield patch


@contextmanager
def simulate_with_small_workloads(gpu_spec, *setups):
    """Simulate `gpu_spec` with narrow models and minimal timing work. Each worker also applies `setups`."""
    setups = (worker_setups.shrink_registry_models, worker_setups.minimize_timing_work, *setups)
    with simulate_with_host_start_method(gpu_spec, *setups) as patch:
        worker_setups.shrink_registry_models(patch)
        yield


def run_default_command(gpu_spec, directory, *setups):
    """Run the CLI with the default measurements and modes. Return its exit status, output and stored run."""
    arguments = ["run", "--models=mlp,cnn", "--dataset=digits", "--epochs=3", "--time-budget=0.01"]
    log_file = directory / "workers.log"
    setups = (partial(worker_setups.redirect_output, log_file), worker_setups.scale_limits_for_digits, *setups)
    with (
        simulate_with_small_workloads(gpu_spec, *setups),
        pytest.MonkeyPatch.context() as patch,
        redirect_stdout(io.StringIO()) as output,
        redirect_stderr(output),
    ):
        use_single_replicate(patch)
        patch.setattr(sys, "argv", ["bench", *arguments, "--out", str(directory / "run")])
        with pytest.raises(SystemExit) as exit_info:
            main()
    return SimpleNamespace(
        exit_status=exit_info.value.code,
        output=output.getvalue() + log_file.read_text(encoding="utf-8"),
        run=bench.load(directory / "run"),
    )


@pytest.fixture(
    scope="module",
    params=[
        simulated_param(GpuDefaults(H100, CUDA_MODES, "amp+graph", "bfloat16"), id="h100"),
        simulated_param(GpuDefaults(T4, CUDA_MODES, "amp+graph", "float16"), id="t4"),
        simulated_param(GpuDefaults(MAC, {"fp32", "amp"}, "amp", "float16"), id="mac"),
    ],
)
def defaults(request):
    return request.param


@pytest.fixture(scope="module")
def failed_command(defaults, tmp_path_factory):
    """Return the result of a default run that fails with a write error in the CNN's third epoch."""
    directory = tmp_path_factory.mktemp("default_run")
    return run_default_command(defaults.gpu_spec, directory, worker_setups.inject_write_error_in_third_cnn_epoch)


@pytest.fixture(scope="module")
def resumed_command(defaults, failed_command):
    return run_default_command(defaults.gpu_spec, failed_command.run.folder.parent)


@pytest.mark.slow
def test_default_run_reports_write_error(failed_command):
    assert failed_command.exit_status == 1
    assert "the disk is full" in failed_command.output


def test_default_run_prints_no_warnings(failed_command):
    assert "Warning" not in failed_command.output


def test_default_run_resumes_after_failure(resumed_command):
    assert resumed_command.exit_status == 0
    assert resumed_command.run.results.trials["cnn-seed0"].notes == ["Resumed after epoch 2."]


def test_resumed_run_reuses_timings(failed_command, resumed_command):
    assert resumed_command.run.results.cases == failed_command.run.results.cases


def test_default_run_selects_gpu(defaults, resumed_command):
    assert resumed_command.run.results.environment.device == defaults.gpu_spec.type


def test_full_size_models_select_amp(defaults, in_process_model_stats):
    plan = plan_run(parse_options(dataset="digits", measure="accuracy", device="cpu"), print)
    sample_count = plan.data["digits"].info.counts["train"]
    uses_amp = {}
    with simulate_gpu(defaults.gpu_spec):
        device = resolve_device("auto")
        for trial in plan.trials:
            recipe = scale_recipe_to_dataset(trial.recipe, sample_count)
            step_count = sample_count // recipe.batch_size * recipe.epochs
            train_flops = plan.find_model_stats(trial).train_flops
            uses_amp[trial.model.name] = select_training_mode(recipe, device, step_count, train_flops).amp
    assert uses_amp == {"mlp": True, "cnn": True}


def test_default_run_trains_in_optimized_mode(defaults, resumed_command):
    summary = resumed_command.run.summary
    assert set(zip(summary["mode"], summary.dtype, strict=True)) == {(defaults.training_mode, defaults.dtype)}
    assert summary.fallback.isna().all()
    assert (summary.test_score > 0.9).all()


def test_default_run_times_each_mode_at_two_batch_sizes(defaults, resumed_command):
    throughput = resumed_command.run.throughput
    assert set(throughput.status) == {"ok"}
    modes_by_group = throughput.groupby(["model", "phase", "batch_size"])["mode"].agg(set)
    assert modes_by_group.tolist() == [defaults.timed_modes] * 8
    assert set(throughput.batch_size) == {128, 256}


def test_default_run_reports_saturating_batch_size(resumed_command):
    assert "Relative to fp32 at batch 128" in resumed_command.output
    assert "amp (batch 256" in resumed_command.output
    assert "a larger batch was timed too" in resumed_command.run.report.read_text(encoding="utf-8")


@pytest.mark.parametrize("model_name", ["mlp", "cnn"])
def test_predict_uses_default_run(defaults, resumed_command, model_name, cli, tmp_path):
    image_file, output_file = tmp_path / "seven.png", tmp_path / "labels.csv"
    Image.fromarray((load_digits().images[7] * 255 / 16).astype("uint8")).save(image_file)
    with simulate_with_small_workloads(defaults.gpu_spec):
        status, _ = cli("predict", resumed_command.run.folder, image_file, "--model", model_name, "--out", output_file)
    assert status == 0
    assert pd.read_csv(output_file).label.tolist() == [7]


def test_gate_compares_models_in_training_mode(defaults, gate):
    options = {"input_shape": (1, 8, 8), "outputs": 10, "batch_size": 16, "budget": 0, "limit": 1e12}
    with simulate_with_host_start_method(defaults.gpu_spec):
        assert gate.model("mlp", against="cnn", mode=defaults.training_mode, **options).value < 1


@pytest.mark.parametrize(
    "gpu_spec,mode",
    [
        pytest.param(None, "amp+graph", marks=pytest.mark.cuda, id="real"),
        simulated_param(T4, "amp+graph", id="t4"),
        pytest.param(MAC, "amp", marks=[pytest.mark.simulated_gpu, pytest.mark.slow], id="mac"),
    ],
)
def test_tabular_model_trains_and_predicts(gpu_spec, mode, run, house_table, tmp_path, no_html_report):
    house_table.to_csv(table_file := tmp_path / "houses.csv", index=False)
    with simulate_machine(gpu_spec):
        result = run("mlp-256", dataset=table_file, target="price", device="auto", set={"mode": mode})
        predictions = bench.predict(result.folder, table_file).price
    assert result.summary["mode"][0] == mode
    assert (predictions - house_table.price).std() < 0.3 * house_table.price.std()


@pytest.mark.parametrize(
    "gpu_spec,measure",
    [
        pytest.param(None, "size,speed,accuracy", marks=pytest.mark.cuda, id="real"),
        simulated_param(H100, "size,accuracy", id="h100"),
    ],
)
@pytest.mark.parametrize("builder", ["Recurrent", "Noisy", "build_on_device"])
def test_model_with_hard_coded_device_runs(gpu_spec, measure, builder, run, no_html_report):
    with simulate_machine(gpu_spec):
        result = run(f"{device_models.__file__}:{builder}", measure=measure, modes="fp32", device="cuda", epochs=2)
    (model_stats,) = result.results.sizes.values()
    assert model_stats.status.ok and model_stats.fingerprints and not model_stats.warnings
    assert all(benchmark.status.ok for benchmark in result.results.cases.values())
    assert result.summary.test_score[0] > 0.5


@pytest.mark.parametrize(
    "gpu_spec",
    [
        pytest.param(None, marks=[pytest.mark.cuda, pytest.mark.slow], id="real"),
        simulated_param(H100, id="h100"),
        simulated_param(T4, id="t4"),
    ],
)
def test_all_modes_are_timed(gpu_spec, run, no_html_report):
    modes = [mode for mode in MODES.values() if not mode.winograd]  # Winograd requires a convolution.
    with simulate_machine(gpu_spec, worker_setups.minimize_timing_work if gpu_spec else None):
        result = run("linear", device="cuda", measure="speed", modes=[mode.name for mode in modes], batch_sizes=16)
    table = result.throughput.set_index(["phase", "mode"])
    assert table.status.tolist() == ["ok"] * 2 * len(modes)
    assert (table.dtype != "float32").tolist() == [mode.amp for mode in modes] * 2
    assert table.compile_seconds.notna().tolist() == [bool(mode.compiler) for mode in modes] * 2
    assert (table.output_error["inference"] < 0.05).all()
    assert table.peak_memory_bytes["train", "amp+graph"] > 0


@pytest.mark.simulated_gpu
@pytest.mark.parametrize("mode", ["amp+reduce-overhead", "max-autotune"])
def test_compiler_mode_with_cuda_graphs_trains(run, no_html_report, mode):
    with simulate_machine(T4):
        (row,) = run("mlp-dropout", device="cuda", set={"mode": mode}, epochs=2).summary.itertuples()
    assert row.mode == mode
    assert row.test_score > 0.8


def test_cpu_supports_max_autotune_but_not_reduce_overhead(run, no_html_report):
    with simulate_machine(worker_setup=worker_setups.minimize_timing_work):
        table = run(measure="speed", modes="reduce-overhead,max-autotune").throughput
    assert [status.partition(":")[0] for status in table.status] == ["unsupported", "ok"] * 2
