"""The `compare` command, on stored runs with synthetic timings and scores."""

from dataclasses import replace
from functools import partial

import pytest

import bench
from bench.storage.records import ReplicateTiming
from bench.storage.results import write_results
from bench.storage.status import Outcome, Status
from projects import run_cli
from synthetic_runs import CPU, SyntheticRunSpec

DEFAULT_NOISE_FACTORS = (0.99, 1.0, 1.01, 1.0, 1.0)


@pytest.fixture
def write_run(tmp_path):
    """Return a function that writes a run with four benchmarks and two trials, and returns its directory.

    Each replicate's step time is `step_seconds` times one of `noise_factors`. `reference_seconds` has the step times
    of the reference workloads. `edit` modifies the results in place, and `fields` are set on every benchmark.
    """

    def write_run_directory(
        name, step_seconds=1.0, reference_seconds=(1.0, 1.0), noise_factors=DEFAULT_NOISE_FACTORS, edit=None, **fields
    ):
        results = SyntheticRunSpec(machine=replace(CPU, modes=("fp32",)), noise=0, quality=0.97).generate_run().results
        references = dict(zip(("dense", "memory"), reference_seconds, strict=False))
        replicates = [
            ReplicateTiming(step_seconds * factor, [step_seconds * factor], 1, [1], references=references)
            for factor in noise_factors
        ]
        fields = {"rounds": replicates, "peak_memory_bytes": 10**6, "graph_breaks": 0} | fields
        results.cases = {key: replace(benchmark, **fields) for key, benchmark in results.cases.items()}
        if edit:
            edit(results)
        (tmp_path / name).mkdir()
        write_results(tmp_path / name, results)
        return tmp_path / name

    return write_run_directory


@pytest.mark.parametrize(
    "change,expected_verdict,expected_status,expected_strict_status",
    [
        ({}, "14 same", 0, 0),
        ({"step_seconds": 1.15}, "4 slower", 1, 1),
        ({"step_seconds": 0.8}, "4 faster", 0, 0),
        ({"step_seconds": 1.05}, "4 inconclusive", 0, 1),
        ({"step_seconds": 1.15, "noise_factors": (0.8, 1, 1.2)}, "4 inconclusive", 0, 1),
        # Machine drift, in all reference workloads or only in the memory workload, explains the slowdown.
        ({"step_seconds": 1.15, "reference_seconds": (1.15, 1.15)}, "4 inconclusive", 0, 1),
        ({"step_seconds": 1.15, "reference_seconds": (1, 1.15)}, "4 inconclusive", 0, 1),
        # A faster machine can mask a slowdown.
        ({"reference_seconds": (0.8, 0.8)}, "4 inconclusive", 0, 1),
        ({"step_seconds": 1.5, "reference_seconds": (1.15, 1.15)}, "4 slower", 1, 1),
        # Format version 1 has a single reference workload.
        ({"step_seconds": 1.3, "reference_seconds": (1,)}, "4 inconclusive", 0, 1),
        ({"step_seconds": 2, "reference_seconds": (1,)}, "4 slower", 1, 1),
        ({"peak_memory_bytes": 1_200_000}, "4 larger", 1, 1),
        ({"peak_memory_bytes": 800_000}, "4 smaller", 0, 0),
        ({"graph_breaks": 1}, "4 worse", 1, 1),
        ({"step_seconds": 5, "hardware": "another"}, "4 not judged", 0, 1),
        ({"status": Status(Outcome.CRASHED, "Aborted")}, "4 broken", 1, 1),
        ({"model": "renamed"}, "4 missing", 0, 1),
    ],
)
def test_verdict_determines_exit_status(write_run, change, expected_verdict, expected_status, expected_strict_status):
    command = ["compare", write_run("base"), write_run("new", **change)]
    status, output = run_cli(*command)
    strict_status, _ = run_cli(*command, "--strict")
    assert (status, strict_status) == (expected_status, expected_strict_status)
    assert expected_verdict in output
    assert ("Cannot tell" in output) == (expected_status != expected_strict_status)


def test_inconclusive_comparison_suggests_check_command(write_run):
    comparison = bench.compare(write_run("base"), write_run("new", step_seconds=1.15, reference_seconds=(1.15, 1.15)))
    assert comparison.headline.startswith("Cannot tell")
    assert "check --base" in comparison.headline


@pytest.mark.parametrize("threshold,expected_status", [("30%", 0), ("30", 0), ("0.3", 0), ("20%", 1), ("x", 2)])
def test_threshold_option_is_parsed(write_run, threshold, expected_status):
    status, _ = run_cli("compare", write_run("base"), write_run("new", step_seconds=1.25), "--threshold", threshold)
    assert status == expected_status


def test_markdown_has_speed_row(write_run, tmp_path):
    run_cli("compare", write_run("base"), write_run("new", step_seconds=1.25), "--markdown", tmp_path / "compare.md")
    expected_row = "| speed | 128.0 samples/s | 102.4 samples/s | 0.800x (0.792 to 0.808) | **slower**"
    assert expected_row in (tmp_path / "compare.md").read_text()


def reduce_mlp_accuracy(results, drops_by_seed=([0.1] * 100,)):
    """Replace the MLP's trial with one trial per seed, whose accuracy is lower by one drop per group of samples."""
    original = results.trials.pop(next(name for name, trial in results.trials.items() if trial.model == "mlp"))
    for seed, drops in enumerate(drops_by_seed):
        group_means = [mean - drop for mean, drop in zip(original.test.group_means, drops, strict=True)]
        name = f"mlp-seed{seed}"
        results.trials[name] = replace(
            original,
            name=name,
            seed=seed,
            test_score=original.test_score - sum(drops) / len(drops),
            test=replace(original.test, group_means=group_means, hits=None),
        )


def test_accuracy_drop_is_regression(write_run):
    status, output = run_cli("compare", write_run("base"), write_run("new", edit=reduce_mlp_accuracy))
    assert status == 1
    assert "-10.00 points" in output
    assert "1 worse" in output


def test_accuracy_drop_within_noise_passes(write_run):
    new = write_run("new", edit=partial(reduce_mlp_accuracy, drops_by_seed=[[0.21, -0.19] * 50]))
    status, output = run_cli("compare", write_run("base"), new)
    assert status == 0
    assert "-1.00 points" in output


def test_accuracy_drop_in_one_seed_is_inconclusive(write_run):
    base, new = (
        write_run(name, edit=partial(reduce_mlp_accuracy, drops_by_seed=[[drop] * 100 for drop in seed_drops]))
        for name, seed_drops in {"base": (0, 0, 0), "new": (0, 0.01, 0.6)}.items()
    )
    status, output = run_cli("compare", base, new, "--strict")
    assert status == 1
    assert "1 inconclusive" in output
    assert "more seeds" in output


def test_scores_on_different_test_sets_are_not_compared(write_run):
    def change_dataset(results):
        reduce_mlp_accuracy(results)
        results.datasets = {name: replace(info, fingerprint="another") for name, info in results.datasets.items()}

    status, output = run_cli("compare", write_run("base"), write_run("new", edit=change_dataset))
    assert status == 0
    assert "2 not judged" in output


def test_disjoint_runs_are_rejected(write_run):
    new = write_run("new", model="other", edit=lambda results: results.trials.clear())
    status, output = run_cli("compare", write_run("base"), new)
    assert status == 2
    assert "nothing can be compared" in output
