"""Time each command on small and large inputs: python benchmarks/width.py DATA RUN [PART ...]

DATA must contain cifar100/, and RUN is a default run. The parts are commands, sweep, images, table and models.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

import bench
from bench.data.images.sources import read_parquet_images

LOAD_SCRIPT = """
import sys, time
from bench.config.parsing import parse_options
from bench.data.loading import load_dataset
from bench.registry.lookup import get_dataset_registry
get_dataset_registry()  # Called here to exclude its imports from the measured time.
start = time.perf_counter()
info = load_dataset(parse_options(dataset=sys.argv[1]), lambda _: None).info
print(f"{time.perf_counter() - start:.2f} s of it loading; fingerprint {info.fingerprint}")
"""


def time_python_process(title: str, *arguments: object) -> float:
    """Run Python with `arguments`, print its time and memory, and return the time in seconds.

    Memory is the RSS of the largest process, excluding file-backed pages.
    """
    start = time.perf_counter()
    peaks = []
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen([sys.executable, *map(str, arguments)], stdout=output, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                memory_infos = (member.memory_info() for member in (process, *process.children(recursive=True)))
                peaks.append(max(memory.rss - getattr(memory, "shared", 0) for memory in memory_infos) / 1e6)
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(0.25)
        seconds = time.perf_counter() - start
        output.seek(0)
        script_output = output.read().strip() if arguments[0] == "-c" else ""
    memory = f"{max(peaks[: len(peaks) // 2 + 1]):.0f} MB peak in the first half, {max(peaks):.0f} MB overall"
    print(f"{title}: {seconds:.2f} s, {memory}, exit status {process.returncode}. {script_output}", flush=True)
    return seconds


def time_bench_command(title: str, *arguments: object) -> float:
    return time_python_process(title, "-m", "bench", *arguments)


def benchmark_commands(temp_directory: Path, data_directory: Path, run_directory: Path) -> None:
    time_bench_command("--help", "--help")
    time_bench_command("list", "list")
    time_bench_command("report", "report", run_directory, "--out", temp_directory / "page.html")
    time_bench_command("compare", "compare", run_directory, run_directory)
    for call in ("load(run).summary", "compare(run, run)", f"report(run, out={str(temp_directory / 'page.html')!r})"):
        time_python_process(
            f"bench.{call.partition('(')[0]}", "-c", f"import bench; run = {str(run_directory)!r}; bench.{call}"
        )
    for cache in ("cold", "warm"):
        time_python_process(f"CIFAR-100, {cache}", "-c", LOAD_SCRIPT, "cifar100")
    time_bench_command(
        "digits without compiling", "run", "--dataset=digits", "--modes=fp32,amp", "--out", temp_directory / "digits"
    )


def benchmark_sweep(temp_directory: Path, data_directory: Path, run_directory: Path) -> None:
    for lr_count in (10, 100):
        output_directory = temp_directory / f"sweep{lr_count}"
        grid = ",".join(str((n + 1) / 1000) for n in range(lr_count))
        options = ["--models=linear", "--dataset=digits", "--measure=accuracy", "--epochs=1", "--seeds=0,1,2,3,4"]
        seconds = time_bench_command(
            f"{5 * lr_count} tiny trials", "run", *options, f"--set=lr={grid}", "--out", output_directory
        )
        summary = bench.load(output_directory).summary
        print(f"  {(seconds - summary.train_seconds.sum()) / len(summary):.3f} s of overhead per trial")
    time_bench_command("their report", "report", output_directory)


def benchmark_images(temp_directory: Path, data_directory: Path, run_directory: Path) -> None:
    source = read_parquet_images(sorted((data_directory / "cifar100").glob("*.parquet")), "fine_label")
    for index, (content, label, split) in enumerate(zip(source.items, source.labels, source.splits, strict=True)):
        assert isinstance(content, bytes)
        for size, copy_count in (("60000", 1), ("600000", 10)):
            (class_directory := temp_directory / size / split / source.classes[label]).mkdir(
                parents=True, exist_ok=True
            )
            for copy_index in range(copy_count):
                (class_directory / f"{index}-{copy_index}.png").write_bytes(content)
    for size in ("60000", "600000"):
        for cache in ("cold", "warm"):
            time_python_process(f"{size} PNG files, {cache}", "-c", LOAD_SCRIPT, temp_directory / size)
    for name, dataset in (
        ("parquet", "cifar100"),
        ("files", temp_directory / "60000"),
        ("tenfold", temp_directory / "600000"),
    ):
        options = ["--models=mlp", "--measure=accuracy", "--epochs=1", "--set=flip=true"]
        time_bench_command(
            f"one epoch from {name}", "run", *options, "--dataset", dataset, "--out", temp_directory / name
        )
        print(f"  test accuracy {bench.load(temp_directory / name).summary.test_score[0]}")


def benchmark_table(temp_directory: Path, data_directory: Path, run_directory: Path) -> None:
    for row_count in (100_000, 1_000_000):
        _generate_table(row_count).to_csv(file := temp_directory / f"{row_count}.csv", index=False)
        options = ["--models=mlp-256", "--target=y", "--measure=accuracy", "--epochs=2"]
        time_bench_command(
            f"a table of {row_count:,} rows",
            "run",
            *options,
            "--dataset",
            file,
            "--out",
            temp_directory / f"table{row_count}",
        )
        time_bench_command(
            "  predicting them",
            "predict",
            temp_directory / f"table{row_count}",
            file,
            "--out",
            temp_directory / "predicted.csv",
        )


def benchmark_table_models(temp_directory: Path, data_directory: Path, run_directory: Path) -> None:
    for row_count in (2_000, 20_000, 200_000):
        _generate_table(row_count).to_csv(file := temp_directory / f"{row_count}.csv", index=False)
        output_directory = temp_directory / f"command{row_count}"
        options = ["--target=y", "--measure=accuracy"]
        time_bench_command(
            f"a table's default models, {row_count:,} rows",
            "run",
            *options,
            "--dataset",
            file,
            "--out",
            output_directory,
        )
        loaded_run = bench.load(output_directory)
        print(pd.concat([loaded_run.summary, loaded_run.baselines])[["model", "test_score", "train_seconds"]])
        setup_code = f"import bench, pandas; frame = pandas.read_csv({str(file)!r})"
        api_output_directory = str(temp_directory / f"python{row_count}")
        api_call = f"bench.run(dataset=frame, target='y', measure='accuracy', out={api_output_directory!r})"
        time_python_process("  bench.run of a DataFrame", "-c", f"{setup_code}; {api_call}")
        for model in ("mlp-table", "gradient-boosting"):
            time_bench_command(
                f"  predict, {model}",
                "predict",
                output_directory,
                file,
                "--model",
                model,
                "--out",
                temp_directory / "predicted.csv",
            )
            time_python_process(
                f"  bench.predict, {model}",
                "-c",
                f"{setup_code}; bench.predict({str(output_directory)!r}, frame, {model!r})",
            )


def _generate_table(row_count: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.lognormal(size=(row_count, 10)).round(4)).add_prefix("x")
    frame = frame.assign(**{f"c{n}": rng.choice(list("abcdefgh"), row_count) for n in range(4)})
    frame["y"] = np.log(frame.x0 * frame.x1 + 0.01) + (frame.c0 == "a") + rng.normal(size=row_count)
    return frame


def main() -> None:
    parts = {
        "commands": benchmark_commands,
        "sweep": benchmark_sweep,
        "images": benchmark_images,
        "table": benchmark_table,
        "models": benchmark_table_models,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="directory that contains cifar100/")
    parser.add_argument("run", type=Path, help="run directory of the default command")
    parser.add_argument("parts", nargs="*", choices=parts, help="parts to run (default: all)")
    options = parser.parse_args()
    for name in options.parts or parts:
        with tempfile.TemporaryDirectory() as directory:
            os.environ |= {"BENCH_CACHE_DIR": f"{directory}/cache", "BENCH_DATA_DIR": str(options.data)}
            parts[name](Path(directory), options.data, options.run)


if __name__ == "__main__":
    main()
