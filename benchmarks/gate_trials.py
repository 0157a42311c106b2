"""Measure the false positive and detection rates of `check` and the `gate` fixture, with one subprocess per run.

python benchmarks/gate_trials.py unchanged|slowed|busy|memory|graph-break|history [--runs N] [--log FILE]

The runs alternate between `mlp` and `cnn`. Both interfaces compare the training step, with their default settings.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from fault_injection import FAULT_LAYERS, FaultInjectionRepo

DEFAULT_RUN_COUNTS = {"unchanged": 50, "slowed": 40, "busy": 20, "memory": 6, "graph-break": 6, "history": 1}
_TRAINING_PEAK_BYTES = {"mlp": 62_110_000, "cnn": 66_160_000}
_GATE_TEST_SOURCE = 'def test_gate(gate):\n    gate.model("net.py:build_with_faults", base="HEAD", device="cpu")\n'
_COMMANDS = {
    "check": "bench check --base HEAD --models net.py:build_with_faults --phases train --device cpu",
    "fixture": "pytest -q -p no:cacheprovider test_gate.py",
}
_INTERMITTENT_LOAD_SCRIPT = """
import random, time
while True:
    deadline = time.monotonic() + random.uniform(0.5, 4)
    while time.monotonic() < deadline:
        pass
    time.sleep(random.uniform(0.5, 4))
"""


@contextmanager
def run_background_load() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", _INTERMITTENT_LOAD_SCRIPT]) as process:
        try:
            yield
        finally:
            process.kill()


def run_gate_command(project: FaultInjectionRepo, interface: str) -> dict[str, Any]:
    start = time.perf_counter()
    command = [sys.executable, "-m", *_COMMANDS[interface].split()]
    process = subprocess.run(command, cwd=project.directory, capture_output=True, text=True, check=False)
    seconds = time.perf_counter() - start
    output = " ".join(process.stdout.split())

    def parse_verdict(measure: str) -> str:
        match = re.search(rf"{measure} (not slower|slower|faster|same|inconclusive|larger|worse)\b", output)
        return match[1] if match else "absent"

    speed_match = re.search(r"\S+ samples/s to .*?\)(; in (\S+))?", output)
    speed_text = speed_match[0] if speed_match else process.stdout + process.stderr
    return {
        "interface": interface,
        "model": project.model,
        "exit_status": process.returncode,
        "seconds": round(seconds, 1),
        "verdicts": {measure: parse_verdict(measure) for measure in ("speed", "peak memory", "graph breaks")},
        "layer_ranked_first": bool(speed_match and speed_match[2] == FAULT_LAYERS[project.model]),
        "speed": " ".join(speed_text.split()),
    }


def run_scenario(scenario: str, run_count: int, temp_directory: Path) -> Iterator[dict[str, Any]]:
    projects = [FaultInjectionRepo(temp_directory / model, model) for model in FAULT_LAYERS]
    for project in projects:
        (project.directory / "test_gate.py").write_text(_GATE_TEST_SOURCE)
        extra_bytes = _TRAINING_PEAK_BYTES[project.model] // 5 if scenario == "memory" else 0
        project.inject_faults(0.1 if scenario == "slowed" else 0.0, extra_bytes, scenario == "graph-break")
    with run_background_load() if scenario == "busy" else nullcontext():
        for run_index in range(run_count):
            for interface in _COMMANDS:
                yield run_gate_command(projects[run_index % len(projects)], interface)


def run_history_scenario(temp_directory: Path) -> None:
    """Run `history` on eight commits, of which commits 1, 3, 4, 6 and 8 each slow the training step by 4%."""
    project = FaultInjectionRepo(temp_directory / "mlp", "mlp")
    slowdown_count = 0
    for is_slower in (True, False, True, True, False, True, False, True):
        slowdown_count += is_slower
        project.inject_faults(1.04**slowdown_count - 1)
        project.commit_model("Slow it by 4%" if is_slower else "Change nothing")
    command = "bench history HEAD~8..HEAD --models net.py:build_with_faults --device cpu --quiet --out"
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", *command.split(), temp_directory / "history"], cwd=project.directory, check=False
    )
    print(f"{time.perf_counter() - start:.0f} s")


def print_summary(records: list[dict[str, Any]]) -> None:
    groups = defaultdict(list)
    for run in records:
        groups[run["interface"], run["model"]].append(run)
    for (interface, model), runs in sorted(groups.items()):
        verdicts = Counter(f"{measure} {verdict}" for run in runs for measure, verdict in run["verdicts"].items())
        failure_count = sum(run["exit_status"] != 0 for run in runs)
        print(
            f"{interface}, {model}: {failure_count} of {len(runs)} failed, in a median of "
            f"{statistics.median(run['seconds'] for run in runs):.1f} s; the slowed layer was ranked first "
            f"{sum(run['layer_ranked_first'] for run in runs)} times; {dict(verdicts)}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenario", choices=DEFAULT_RUN_COUNTS)
    parser.add_argument("--runs", type=int, help="number of runs per interface")
    parser.add_argument("--log", type=Path, help="append runs to this file and summarize all runs in it")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        if options.scenario == "history":
            return run_history_scenario(Path(temp_directory))
        log_path = options.log or Path(temp_directory, "log")
        with log_path.open("a") as file:
            for run in run_scenario(
                options.scenario,
                DEFAULT_RUN_COUNTS[options.scenario] if options.runs is None else options.runs,
                Path(temp_directory),
            ):
                print(json.dumps(run), file=file, flush=True)
        print_summary([json.loads(line) for line in log_path.read_text().splitlines()])


if __name__ == "__main__":
    main()
