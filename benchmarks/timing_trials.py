"""Validate the measured throughputs, their confidence intervals and `compare`.

python benchmarks/timing_trials.py torch            interleave this project's timer with torch.utils.benchmark
python benchmarks/timing_trials.py timm SCRIPT      interleave `bench run` with timm's benchmark.py
python benchmarks/timing_trials.py settings SCRIPT  compare inference throughput as our settings are added to SCRIPT
python benchmarks/timing_trials.py repeat DIR       add a timing run of the default models; accepts `run` options
python benchmarks/timing_trials.py slowed DIR       add a run of the same models in fp32, each slowed 1.5 times
python benchmarks/timing_trials.py judge DIR        report interval coverage, and run `compare` on all pairs of runs
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd

import bench
from bench.analysis.frames import Run
from bench.analysis.throughput import compute_paired_speedup
from bench.config.parsing import parse_options
from bench.gates.changes import SPEED, Verdict, compare_results
from bench.runner.planning import plan_run
from bench.timing.engine import TargetEntry, TimingEngine
from bench.timing.sampling import SamplingBudget
from bench.timing.workloads import ModelTarget
from bench.workers.startup import start_fork_server
from fault_injection import FAULT_LAYERS, FaultInjectionRepo
from torch_timer import TorchBenchmarkTarget

REPETITION_COUNT = 3
BENCHMARK_KEY_COLUMNS = ["model", "phase", "mode"]
TIMM_OPTIONS = ("--model=resnet18", "--device=cpu", "--batch-size=128", "--img-size=32", "--num-classes=100")
MALLOC_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": "33554432", "MALLOC_TRIM_THRESHOLD_": "536870912"}


def compare_with_torch_benchmark() -> None:
    options = parse_options(models="mlp,cnn,timm:resnet18", measure="speed", modes="fp32", device="cpu")
    start_fork_server(options)
    plan = plan_run(options, print)
    for spec in plan.benchmarks:
        targets = {"ours": ModelTarget(spec), "torch": TorchBenchmarkTarget(spec)}
        engine = TimingEngine(
            {name: TargetEntry(target, name, "", name) for name, target in targets.items()}, plan.worker_config
        )
        engine.measure_groups(
            [list(targets)], SamplingBudget(total_seconds=18, replicate_seconds=3), lambda groups: groups
        )
        bench_series, torch_series = engine.series.values()
        speedup = compute_paired_speedup(bench_series.replicates, torch_series.replicates, 0.95)
        assert speedup is not None
        print(
            f"{spec.label}: our throughput is {speedup.value:.3f} of torch's ({speedup.low:.3f} to {speedup.high:.3f})"
        )


def measure_wall_time(*arguments: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start


def run_speed_benchmark(models: str, output_directory: Path, *options: str) -> float:
    return measure_wall_time(
        "-m", "bench", "run", "--measure=speed", f"--models={models}", f"--out={output_directory}", *options
    )


def compare_with_timm(script: str) -> None:
    for _ in range(REPETITION_COUNT):
        with tempfile.TemporaryDirectory() as output_directory:
            seconds = run_speed_benchmark("timm:resnet18", Path(output_directory), "--modes=fp32", "--recipe=general")
            table = bench.load(output_directory).throughput
        widths = " and ".join(f"±{width:.1%}" for width in (table.ci_high - table.ci_low) / 2 / table.samples_per_s)
        timm_seconds = measure_wall_time(script, *TIMM_OPTIONS, "--bench=both")
        print(f"ours {seconds:.1f} s, {widths}; timm's script {timm_seconds:.1f} s", flush=True)


def measure_settings_effect(script: str) -> None:
    def measure_timm_throughput(*options: str, **environment: str) -> float:
        command = [sys.executable, script, *TIMM_OPTIONS, "--bench=infer", *options]
        process = subprocess.run(command, env=os.environ | environment, check=True, capture_output=True, text=True)
        return json.loads(process.stdout.partition("--result")[2])["infer_samples_per_sec"]

    for _ in range(REPETITION_COUNT):
        with tempfile.TemporaryDirectory() as output_directory:
            run_speed_benchmark("timm:resnet18", Path(output_directory), "--modes=fp32", "--phases=inference")
            throughputs = {"ours": bench.load(output_directory).throughput.samples_per_s.item()}
        throughputs["timm's script"] = measure_timm_throughput()
        throughputs["channels-last"] = measure_timm_throughput("--channels-last")
        throughputs["and the allocator"] = measure_timm_throughput("--channels-last", **MALLOC_ENVIRONMENT)
        print("; ".join(f"{name} {throughput:,.0f}" for name, throughput in throughputs.items()), flush=True)


def add_unchanged_run(directory: str, *options: str) -> None:
    output_directory = Path(directory, f"unchanged-{datetime.now():%Y%m%d-%H%M%S}")
    print(f"{run_speed_benchmark('mlp,cnn', output_directory, *options):.0f} s")


def add_slowed_run(directory: str) -> None:
    with tempfile.TemporaryDirectory() as temp_directory:
        files = []
        for model in FAULT_LAYERS:
            project = FaultInjectionRepo(Path(temp_directory, model), model)
            project.inject_faults(slowdown=0.5)
            files.append(project.directory / f"{model}.py")  # The file name becomes the model name.
            files[-1].write_text((project.directory / "net.py").read_text() + "build = build_with_faults\n")
        output_directory = Path(directory, f"slowed-{datetime.now():%Y%m%d-%H%M%S}")
        run_speed_benchmark(",".join(map(str, files)), output_directory, "--modes=fp32")


def compute_coverage(table: pd.DataFrame, value_column: str, low_column: str, high_column: str) -> pd.DataFrame:
    """Return each benchmark's mean over runs, median CI half-width, and number of CIs that contain the mean."""
    mean = np.exp(
        np.log(table[value_column]).groupby([table[column] for column in BENCHMARK_KEY_COLUMNS]).transform("mean")
    )
    coverage_table = table[BENCHMARK_KEY_COLUMNS].assign(
        mean=mean,
        width=(table[high_column] - table[low_column]) / 2 / table[value_column],
        covered=mean.between(table[low_column], table[high_column]),
    )
    return (
        coverage_table.groupby(BENCHMARK_KEY_COLUMNS)
        .agg({"mean": "first", "width": "median", "covered": "sum"})
        .round(3)
    )


def evaluate_runs(directory: str) -> None:
    unchanged, slowed = (
        [*map(bench.load, sorted(Path(directory).glob(f"{prefix}-*")))] for prefix in ("unchanged", "slowed")
    )
    print(f"{len(unchanged)} runs, from {unchanged[0].results.created} to {unchanged[-1].results.created}")
    table = pd.concat([run.throughput for run in unchanged], ignore_index=True).query("status == 'ok'")
    print(
        "Mode ratios:",
        compute_coverage(table.query("mode != 'fp32'"), "speedup", "speedup_low", "speedup_high"),
        sep="\n",
    )
    print("Throughputs:", compute_coverage(table, "samples_per_s", "ci_low", "ci_high"), sep="\n")

    def get_speed_verdicts(base: Run, new: Run) -> list[Verdict]:
        changes = compare_results(base.results, new.results, 0.05).changes
        return [change.verdict for change in changes if change.measure == SPEED and change.verdict.was_compared]

    pairs = [get_speed_verdicts(base, new) for base, new in itertools.permutations(unchanged, 2)]
    false_positive_count = sum(Verdict.SLOWER in pair_verdicts for pair_verdicts in pairs)
    print(
        f"Unchanged: {false_positive_count} false positives in {len(pairs)} ordered pairs; "
        f"{Counter(map(str, itertools.chain(*pairs)))}"
    )
    if pairs := [get_speed_verdicts(base, new) for base in unchanged for new in slowed]:
        detected_count = sum(Verdict.SLOWER in pair_verdicts for pair_verdicts in pairs)
        detected_fraction = statistics.fmean(
            verdict is Verdict.SLOWER for pair_verdicts in pairs for verdict in pair_verdicts
        )
        print(
            f"Slowed 1.5 times: detected in {detected_count} of {len(pairs)} pairs, "
            f"and in {detected_fraction:.1%} of their benchmarks"
        )


def main() -> None:
    commands: dict[str, Callable[..., None]] = {
        "torch": compare_with_torch_benchmark,
        "timm": compare_with_timm,
        "settings": measure_settings_effect,
        "repeat": add_unchanged_run,
        "slowed": add_slowed_run,
        "judge": evaluate_runs,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the arguments of the command, as listed above")
    options = parser.parse_args()
    commands[options.command](*options.arguments)


if __name__ == "__main__":
    main()
