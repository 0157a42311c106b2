"""Run the default command with cold caches, and compare it with the standalone PyTorch scripts.

python benchmarks/peers.py --out DIRECTORY
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import bench
from bench.analysis.frames import Run
from bench.config.options import Options
from bench.data.builtin import locate_dataset_files
from bench.registry.lookup import get_dataset_registry

MODELS = ("mlp", "cnn")


def locate_cifar100(data_dir: Path | None) -> Path:
    """Return the directory of the CIFAR-100 Parquet files, downloading them if necessary."""
    _, paths = locate_dataset_files(
        get_dataset_registry()["cifar100"], Options(data_dir=data_dir).resolved_data_dir, print
    )
    if paths[0].suffix != ".parquet":
        raise bench.BadInputError(f"The scripts require CIFAR-100 as Parquet files; got {paths[0]}.")
    return paths[0].parent


def run_default_command(data_directory: Path, device: str, output_directory: Path) -> int:
    """Run the default command with empty caches, print its time and peak RSS, and return its exit status."""
    with tempfile.TemporaryDirectory() as cache_root:
        cache_variables = {
            name: f"{cache_root}/{name}" for name in ("BENCH_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR")
        }
        Path(cache_variables["TMPDIR"]).mkdir()
        command = [
            sys.executable,
            "-m",
            "bench",
            "run",
            "--models=mlp,cnn",
            f"--data-dir={data_directory}",
            f"--out={output_directory}",
        ]
        start = time.perf_counter()
        peak_rss = 0
        process = psutil.Popen([*command, "--device", device], env=os.environ | cache_variables)
        while process.poll() is None:
            # The sum is an upper bound, because shared pages count once per process.
            with contextlib.suppress(psutil.Error):
                peak_rss = max(
                    peak_rss, sum(member.memory_info().rss for member in (process, *process.children(recursive=True)))
                )
            time.sleep(0.5)
    seconds = time.perf_counter() - start
    print(f"default command, cold: {seconds:.0f} s, at most {peak_rss / 1e9:.2f} GB resident", flush=True)
    return process.returncode


def measure_speedup(run: Run, script: str, model: str, data_directory: Path) -> float:
    """Run `script` ("tuned" or "plain") on the device of `run`, and return its training time divided by the run's."""
    command = [sys.executable, str(Path(__file__).with_name(f"{script}_pytorch.py")), model, f"--data={data_directory}"]
    process = subprocess.run([*command, "--device", run.results.environment.device], stdout=subprocess.PIPE, check=True)
    script_result = json.loads(process.stdout.splitlines()[-1])
    run_result = run.summary.set_index("model").loc[model]
    ratio = script_result["train_seconds"] / run_result.train_seconds
    print(
        f"{model}: ours {run_result.test_score:.1%} in {run_result.train_seconds:.1f} s; "
        f"{script} {script_result['test_score']:.1%} in {script_result['train_seconds']:.1f} s; {ratio:.2f}x",
        flush=True,
    )
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-dir", type=Path, help="directory that contains CIFAR-100 (default: download it)")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--scripts", default="tuned,plain")
    options = parser.parse_args()
    if options.out.exists():
        parser.error(f"--out must not exist, because a resumed run cannot be timed; got {options.out}")
    data_directory = locate_cifar100(options.data_dir)
    if status := run_default_command(data_directory, options.device, options.out):
        sys.exit(status)
    for script in options.scripts.split(","):
        for model in MODELS:
            measure_speedup(bench.load(options.out), script, model, data_directory)


if __name__ == "__main__":
    main()
