"""The report's summary for each type of run: title, findings, caveats and recommended code."""

import re
from dataclasses import replace

import pytest
import torch
from torch import nn

import bench
import simulated_gpu
from bench.reporting.overview import ReportData
from bench.reporting.summary import build_summary
from bench.storage.records import Score
from synthetic_runs import AMP_CPU, CPU, GPU, OLD_GPU, SyntheticRunSpec


def summarize_runs(*runs):
    return build_summary(ReportData(list(runs)))


def generate_summary(**spec_fields):
    return summarize_runs(SyntheticRunSpec(**spec_fields).generate_run())


def generate_sweep_summary(val_scores, seed_count=1):
    """Return the summary of a sweep of three learning rates, with one of `val_scores` for each trial."""
    run = SyntheticRunSpec(models=("mlp",), learning_rates=(0.001, 0.01, 0.1), seed_count=seed_count).generate_run()
    trials = zip(run.results.trials.items(), val_scores, strict=True)
    run.results.trials = {name: replace(record, val_score=score) for (name, record), score in trials}
    return summarize_runs(run)


@pytest.fixture(scope="module")
def speed_summary():
    return generate_summary(seed_count=0, batch_sizes=(1, 128))


def test_speed_summary_omits_dataset_name(speed_summary):
    assert speed_summary.title == "Speed of mlp and cnn"
    assert "cifar100" not in str(speed_summary)


def test_first_speed_finding_has_latency_and_throughput(speed_summary):
    assert re.search(r"\d ms for inference at batch 1\b.* reaches [\d,]+ samples/s", speed_summary.findings[0])


def test_speed_summary_compares_fastest_and_slowest_model():
    run = SyntheticRunSpec(models=tuple("abcdef"), seed_count=0, speedups={"compile": 1.0}).generate_run()
    rows = run.throughput.query("phase == 'inference' and mode == 'fp32'")
    slowest, *_, fastest = rows.sort_values("samples_per_s").model
    findings = " ".join(summarize_runs(run).findings)
    assert re.search(rf"{fastest} has \S+ times the throughput of {slowest}\.", findings)
    assert "4 fastest of 6" in findings


SWEEP_HEADLINES = {
    (0.5, 0.9, 0.7): "For mlp, learning rate 0.01 is best, with 90.0% validation accuracy.",
    (0.5, 0.7, 0.9): "For mlp, learning rate 0.1 is best, with 90.0% validation accuracy. No larger value was tried.",
    (0.5, 0.9, 0.895): "For mlp, 2 values of the learning rate tie for best: 0.01 and 0.1.",
    (1.0, 1.0, 1.0): "For mlp, all 3 configurations tie within noise.",
}


@pytest.mark.parametrize("val_scores,expected_headline", SWEEP_HEADLINES.items())
def test_sweep_headline_names_best_value_or_tie(val_scores, expected_headline):
    summary = generate_sweep_summary(val_scores)
    assert summary.title == "Sweep of learning rate on cifar100"
    assert summary.findings[0] == expected_headline


@pytest.mark.parametrize("val_scores", SWEEP_HEADLINES)
def test_sweep_chart_plots_validation_scores(val_scores):
    chart = generate_sweep_summary(val_scores).chart
    assert chart.ticks == ["0.001", "0.01", "0.1"]
    assert [point.y for point in chart.points] == list(val_scores)


def test_sweep_with_two_seeds_finds_clear_winner():
    summary = generate_sweep_summary((0.79, 0.81, 0.89, 0.91, 0.80, 0.82), seed_count=2)
    assert "learning rate 0.01 is best" in summary.findings[0]


@pytest.fixture(scope="module", params=range(5))
def tabular_run(request):
    return SyntheticRunSpec(seed=request.param, is_table=True).generate_run()


@pytest.fixture(scope="module")
def tabular_summary(tabular_run):
    return summarize_runs(tabular_run)


def test_tabular_headline_compares_best_network_with_boosting(tabular_run, tabular_summary):
    best_model = tabular_run.summary.sort_values("test_score").model.iloc[0]
    assert f"{best_model} (the best network)" in tabular_summary.findings[0]
    assert "gradient-boosting" in tabular_summary.findings[0]


def test_tabular_title_names_target(tabular_summary):
    assert tabular_summary.title == 'Predicting price in the table "train"'


def test_tabular_summary_reports_missing_values(tabular_summary):
    assert "1 column has missing" in tabular_summary.findings[-1]


def test_large_difference_on_five_groups_is_underpowered():
    run = SyntheticRunSpec(models=("mlp",), is_table=True, batch_sizes=()).generate_run()
    for (name, record), rmse in zip(run.results.trials.items(), (17, 5), strict=True):
        group_means = [rmse**2 * factor for factor in (0.8, 0.9, 1, 1.1, 1.2)]
        test_details = replace(record.test, group_means=group_means, dummy_scores={"rmse": Score(20, [400] * 5)})
        run.results.trials[name] = replace(record, test_score=rmse, test=test_details)
    summary = summarize_runs(run)
    assert summary.findings[0].startswith("gradient-boosting leads mlp, but the test set is too small to be sure")
    assert summary.caveats[0].endswith("--folds tests all of the data.")


def test_precise_run_has_no_caveats():
    assert generate_summary(seed=1).caveats == []


def test_noisy_timings_add_caveat():
    assert any("noisy" in caveat for caveat in generate_summary(seed=1, noise=0.2).caveats)


def test_merged_runs_add_caveat():
    summary = summarize_runs(*(SyntheticRunSpec(1).generate_run(name) for name in "ab"))
    assert any("at different times" in caveat for caveat in summary.caveats)


def test_failure_message_names_models_and_reason():
    failures = generate_summary(failure_rate=1, batch_sizes=()).failures
    assert failures == ["Could not train mlp and cnn: out of memory: it asked for 80 GB"]


@pytest.fixture(scope="module")
def no_amp_summary():
    return generate_summary(machine=CPU, speedups={"compile": 0.8})


def test_unsupported_and_slower_modes_are_not_recommended(no_amp_summary):
    assert {cell.text for row in no_amp_summary.recommendations.rows for cell in row[1:]} == {"nothing helps"}
    assert not no_amp_summary.code


def test_unsupported_mode_is_explained(no_amp_summary):
    assert no_amp_summary.recommendations.caption.endswith("AMP was not timed: this CPU has no native half precision.")


def test_compile_is_not_recommended_without_speedup_over_amp():
    summary = generate_summary(machine=AMP_CPU, speedups={"amp": 1.5, "amp+compile": 1.4}, noise=0.0001)
    cells = {(cell.text, cell.detail) for row in summary.recommendations.rows for cell in row[1:]}
    assert cells == {("AMP: 50% faster", "torch.compile adds no clear speedup")}
    assert "compile" not in summary.code


def generate_recommended_code(machine, fastest_mode):
    speedups = dict.fromkeys(machine.modes, 1.0) | {fastest_mode: 2.0}
    return generate_summary(machine=machine, speedups=speedups, noise=0.001).code


def test_recommended_code_enables_amp_and_compile(monkeypatch):
    # The stub flattens the output, so the output shape shows that the compiled model ran.
    monkeypatch.setattr(torch, "compile", lambda model, dynamic: nn.Sequential(model, nn.Flatten(0)))
    namespace = {"torch": torch, "model": nn.Linear(3, 2), "inputs": torch.ones(4, 3)}
    exec(generate_recommended_code(AMP_CPU, "amp+compile"), namespace)
    assert (namespace["outputs"].dtype, namespace["outputs"].shape) == (torch.bfloat16, (8,))


def test_recommended_code_enables_winograd():
    namespace = {"bench": bench, "model": nn.Conv2d(32, 32, 3, padding=1), "inputs": torch.randn(32, 32, 4, 4)}
    exec(generate_recommended_code(replace(CPU, modes=("fp32", "winograd")), "winograd"), namespace)
    assert "Winograd" in namespace["outputs"].grad_fn.name()


def test_recommended_code_replays_cuda_graph(cuda):
    step_count = torch.zeros(1, device=cuda)
    namespace = {"torch": torch, "step": lambda: step_count.add_(1)}
    exec(generate_recommended_code(replace(GPU, modes=("fp32", "graph")), "graph"), namespace)
    namespace["graph"].replay()
    assert step_count.item() == 2


@pytest.mark.simulated_gpu
def test_recommended_code_scales_float16_loss():
    with simulated_gpu.simulate_machine(simulated_gpu.T4):
        model = nn.Linear(3, 2).to("cuda")
        inputs = torch.ones(4, 3, device="cuda")
        initial_bias_sum = model.bias.sum().item()
        namespace = {"torch": torch, "model": model, "inputs": inputs, "loss": model(inputs).mean()}
        namespace["optimizer"] = torch.optim.SGD(model.parameters(), lr=1)
        exec(generate_recommended_code(OLD_GPU, "amp"), namespace)
        assert model.bias.sum().item() == pytest.approx(initial_bias_sum - 1, abs=1e-3)
