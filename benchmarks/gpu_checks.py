"""Run every check that requires a GPU, print one line per check, and exit with status 1 if any failed."""

import argparse
import subprocess
import sys
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

import bench
from bench.analysis.frames import Run
from bench.device import resolve_device
from bench.storage.records import TrialResult
from peers import MODELS, locate_cifar100, measure_speedup, run_default_command

CheckResult = tuple[bool, str]
MIN_CNN_ACCURACY = 0.60  # Stricter than the lower bound of the CNN's expected accuracy range.
MAX_H100_TRAIN_SECONDS = {"mlp": 1, "cnn": 3}
MIN_H100_SPEEDUP = 2
MAX_TOTAL_MINUTES = 10


def run_all_checks(data_dir: Path | None, output_directory: Path) -> Iterator[CheckResult]:
    """Yield the result of each check. A failure skips only the checks that depend on it."""
    device = resolve_device("auto").type
    yield device != "cpu", "torch finds a GPU that runs its kernels"
    if device == "cpu":
        return
    if device == "cuda":
        pytest_process = subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "-m", "cuda", "--ignore=tests/perf"], check=False
        )
        yield pytest_process.returncode == 0, "the CUDA tests pass"
    try:
        cifar_directory = locate_cifar100(data_dir)
    except bench.BenchError as error:
        yield False, f"CIFAR-100 is available: {error}"
        return
    yield (
        run_default_command(cifar_directory, device, output_directory) == 0,
        f"the default command succeeds, in {output_directory}",
    )
    if not (output_directory / "results.json").exists():
        return
    run = bench.load(output_directory)
    yield from check_timings(run)
    for model in MODELS:
        yield from check_training(run, model, cifar_directory)


def check_timings(run: Run) -> Iterator[CheckResult]:
    benchmarks = run.results.cases.values()
    failed_labels = [
        f"{benchmark.model} {benchmark.phase} {benchmark.mode}"
        for benchmark in benchmarks
        if benchmark.status.is_failure
    ]
    yield (
        bool(benchmarks) and not failed_labels,
        f"no benchmark fails{': ' if failed_labels else ''}{', '.join(failed_labels)}",
    )
    saturated = {
        (benchmark.model, benchmark.phase) for benchmark in benchmarks if benchmark.batch_limit and benchmark.rounds
    }
    yield len(saturated) == 2 * len(MODELS), "each model and phase is also timed at a larger batch"
    if run.results.environment.device == "cuda" and run.results.environment.amp_dtype:
        skip_reasons = {str(benchmark.status) for benchmark in benchmarks if not benchmark.rounds}
        yield (
            not skip_reasons,
            f"every default mode has a measurement{': ' if skip_reasons else ''}{'; '.join(skip_reasons)}",
        )


def check_training(run: Run, model: str, data_directory: Path) -> Iterator[CheckResult]:
    record = run.results.trials.get(f"{model}-seed0")
    if not isinstance(record, TrialResult):
        yield False, f"{model} is scored: {record.status if record else 'it was not trained'}"
        return
    yield not record.fallback, f"{model} trains in its optimized mode: {record.fallback or record.mode}"
    low, high = run.results.sizes[record.network].bands["cifar100"]
    if model == "cnn":
        low = MIN_CNN_ACCURACY
    yield low <= record.test_score <= high, f"{model} scores from {low:.0%} to {high:.0%}: {record.test_score:.1%}"
    # tuned_pytorch.py uses `torch.channels_last`, which the harness disables on MPS.
    if run.results.environment.device == "cuda":
        yield from check_training_speed(run, record, data_directory)


def check_training_speed(run: Run, record: TrialResult, data_directory: Path) -> Iterator[CheckResult]:
    model = record.model
    seconds = record.train_seconds
    try:
        ratio = measure_speedup(run, "tuned", model, data_directory)
    except subprocess.CalledProcessError:
        yield False, f"tuned_pytorch.py trains {model}"
        return
    if "H100" not in record.hardware:  # The speed targets apply to the H100 only.
        yield True, f"tuned_pytorch.py trains {model}, in {ratio:.2f} times our time"
        return
    limit = MAX_H100_TRAIN_SECONDS[model]
    yield seconds < limit, f"{model} trains in under {limit} s: {seconds:.2f} s"
    yield (
        ratio >= MIN_H100_SPEEDUP,
        f"{model} trains {MIN_H100_SPEEDUP} times as fast as tuned_pytorch.py: {ratio:.2f}x",
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/gpu.sh", description=__doc__)
    parser.add_argument("--data-dir", type=Path, help="directory that contains CIFAR-100 (default: download it)")
    parser.add_argument("--out", type=Path, default=Path("reports", f"{datetime.now():%Y%m%d-%H%M%S}-gpu"))
    options = parser.parse_args()
    start = time.monotonic()
    if options.out.exists():
        parser.error(f"--out must not exist, because a resumed run cannot be timed; got {options.out}")
    checks = list(run_all_checks(options.data_dir, options.out))
    minutes = (time.monotonic() - start) / 60
    checks.append((minutes < MAX_TOTAL_MINUTES, f"all checks take under {MAX_TOTAL_MINUTES} minutes: {minutes:.1f}"))
    print()
    for passed, text in checks:
        print("pass" if passed else "FAIL", text)
    sys.exit(not all(passed for passed, _ in checks))


if __name__ == "__main__":
    main()
