import pytest

import bench
from bench.runner import trials
from bench.storage.records import Perturbation
from shared_runs import create_plan

pytestmark = pytest.mark.usefixtures("no_html_report")


def get_perturbation_scores(result):
    (record,) = result.results.trials.values()
    return record.test.perturbed_scores


def test_resume_adds_robustness_without_retraining(run):
    original_run = run(epochs=1)
    assert get_perturbation_scores(original_run) is None
    resumed_run = run(epochs=1, measure="robustness", out=original_run.folder)
    scores = get_perturbation_scores(resumed_run)
    assert scores[Perturbation.NONE] == resumed_run.summary.test_score[0] > scores[Perturbation.TRANSLATE_2]
    assert resumed_run.summary.train_seconds[0] == original_run.summary.train_seconds[0]


@pytest.mark.parametrize("time_fraction,is_measured", [(0.02, True), (0.04, False)])
def test_default_run_measures_robustness_below_time_limit(run, monkeypatch, time_fraction, is_measured):
    monkeypatch.setattr("bench.timing.matrix.time_benchmark_matrix", lambda *_: [])
    monkeypatch.setattr(trials, "estimate_trial_seconds", lambda *_: 100)
    monkeypatch.setattr(trials, "estimate_robustness_seconds", lambda *_: 100 * time_fraction)
    result = run(epochs=1, measure=None, modes="fp32", phases="inference")
    assert bool(get_perturbation_scores(result)) == is_measured


def test_robustness_crash_preserves_test_score(run, model_file, tmp_path):
    # The journal entry exists only after training has finished.
    journal_path = tmp_path / "run" / "journal" / "net-seed0.json"
    model = model_file("net", f"if os.path.exists({str(journal_path)!r}): os._exit(3)")
    result = run(model, epochs=1, measure="robustness", out=tmp_path / "run")
    assert result.summary.test_score[0] > 0.3
    assert result.failures == ["The robustness of net-seed0 was not measured: crashed: exit status 3"]


def test_robustness_requires_images(house_table):
    with pytest.raises(bench.BadInputError, match="robustness requires images"):
        create_plan(dataset=house_table, target="price", measure="robustness")
