import numpy as np
import pytest
import sklearn.metrics
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

import bench
from bench import BadInputError
from bench.analysis.scores import compute_score_difference, group_trials, select_best_groups
from bench.reporting.overview import ReportData
from bench.reporting.summary import build_summary
from bench.tasks import AVERAGE_PRECISION, METRICS, REGRESSION_METRICS
from synthetic_runs import skip_chart_rendering
from tables import make_noise, make_numeric_table, make_visits_table, write_table


def encode_one_hot(labels, probabilities):
    return np.eye(probabilities.shape[1])[labels]


# Each function takes the targets and the predictions, which are class probabilities for classification.
SKLEARN_METRICS = {
    "accuracy": lambda labels, probs: sklearn.metrics.accuracy_score(labels, probs.argmax(1)),
    "balanced_accuracy": lambda labels, probs: sklearn.metrics.balanced_accuracy_score(labels, probs.argmax(1)),
    "roc_auc": lambda labels, probs: sklearn.metrics.roc_auc_score(encode_one_hot(labels, probs), probs),
    "average_precision": lambda labels, probs: sklearn.metrics.average_precision_score(
        encode_one_hot(labels, probs), probs
    ),
    "log_loss": sklearn.metrics.log_loss,
    "rmse": sklearn.metrics.root_mean_squared_error,
    "mae": sklearn.metrics.mean_absolute_error,
    "r2": sklearn.metrics.r2_score,
}


def generate_outputs_and_targets(metric, rng, sample_count=300, class_count=3, decimals=9):
    """Return noisy model outputs and their targets. `decimals=0` produces tied logits."""
    if metric in REGRESSION_METRICS:
        targets = rng.normal(size=sample_count)
        return targets[:, None] + rng.normal(size=(sample_count, 1)), targets
    labels = np.minimum(rng.geometric(0.6, sample_count) - 1, class_count - 1)
    return (rng.normal(size=(sample_count, class_count)) + np.eye(class_count)[labels]).round(decimals), labels


@pytest.mark.parametrize("name", METRICS)
@given(seed=st.integers(0, 10**6), class_count=st.integers(2, 4), decimals=st.sampled_from([0, 9]))
def test_metric_matches_scikit_learn(name, seed, class_count, decimals):
    rng = np.random.default_rng(seed)
    outputs, targets = generate_outputs_and_targets(METRICS[name], rng, class_count=class_count, decimals=decimals)
    expected = SKLEARN_METRICS[name](targets, softmax(outputs, 1) if outputs.shape[1] > 1 else outputs)
    assert METRICS[name].compute_score(outputs, targets) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("name", [name for name in METRICS if name != "rmse"])
def test_per_sample_values_estimate_standard_error(name):
    metric = METRICS[name]
    rng = np.random.default_rng(0)
    values = np.array([metric.per_sample(*generate_outputs_and_targets(metric, rng, 1000)) for _ in range(400)])
    assert values.std(1).mean() / 1000**0.5 == pytest.approx(values.mean(1).std(), rel=0.1)


def make_fraud_table(row_count, **options):
    """Return a table whose target `y` has the rare class `fraud`."""
    table = make_numeric_table(row_count, **options)
    return table.assign(y=np.where(table.a + make_noise(row_count) / 10 > 2, "fraud", "legit"))


@pytest.fixture(scope="module")
def fraud_path(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("fraud"), make_fraud_table(1500))


@pytest.fixture(scope="module")
def train_on_table(tmp_path_factory):
    """Return a function that trains `linear` on the column `y`, in a new run directory unless `out` is passed."""

    def train_linear_model(dataset, **options):
        defaults = {"target": "y", "measure": "accuracy", "device": "cpu", "out": tmp_path_factory.mktemp("run")}
        with skip_chart_rendering():
            return bench.run("linear", dataset=dataset, quiet=True, **defaults | options)

    return train_linear_model


@pytest.mark.integration
class TestMetricOption:
    @pytest.fixture(scope="class", params=METRICS)
    @classmethod
    def metric(cls, request):
        return METRICS[request.param]

    @pytest.fixture(scope="class")
    @classmethod
    def sweep_run(cls, metric, train_on_table, fraud_path, tmp_path_factory):
        path = fraud_path
        if metric in REGRESSION_METRICS:
            path = write_table(tmp_path_factory.mktemp("visits"), make_visits_table())
        return train_on_table(path, metric=metric.name.upper().replace("_", "-"), epochs=4, set="lr=0.003,0.1")

    @pytest.fixture
    def sweep_groups(self, sweep_run):
        """The trial group of each learning rate, without the gradient boosting group."""
        first, second, _ = group_trials(sweep_run.results)
        return first, second

    def test_outputs_name_metric(self, metric, sweep_run):
        assert set(sweep_run.summary.metric) == {metric.name}
        assert f"Test {metric.label}" in sweep_run.report.read_text(encoding="utf-8")

    def test_metric_selects_best_epoch(self, metric, sweep_groups):
        for group in sweep_groups:
            (trial,) = group.trials
            scores = [metric.sign * epoch.val_score for epoch in trial.curve]
            assert scores[trial.best_epoch - 1] == max(scores)

    def test_metric_selects_best_configuration(self, metric, sweep_run, sweep_groups):
        best_group = select_best_groups(group_trials(sweep_run.results))[0]
        assert metric.sign * best_group.val_score == max(metric.sign * group.val_score for group in sweep_groups)

    def test_interval_contains_score(self, sweep_run, sweep_groups):
        interval = sweep_groups[1].score
        assert interval.low < sweep_run.summary.test_score[1] < interval.high

    def test_paired_difference_equals_score_difference(self, sweep_run, sweep_groups):
        expected = np.diff(sweep_run.summary.test_score)[0]
        assert compute_score_difference(*sweep_groups).value == pytest.approx(expected)

    def test_results_table_ends_with_dummy_baseline(self, sweep_run):
        assert ReportData([sweep_run]).results_table.rows[-1][0].text == "dummy baseline"


@pytest.mark.integration
class TestProvidedTestFile:
    @pytest.fixture(scope="class")
    @classmethod
    def holdout_path(cls, tmp_path_factory):
        return write_table(tmp_path_factory.mktemp("holdout"), make_fraud_table(500, seed=3), "test.csv")

    @pytest.fixture(scope="class")
    @classmethod
    def holdout_run(cls, train_on_table, fraud_path, holdout_path):
        return train_on_table(fraud_path, test=holdout_path, metric=AVERAGE_PRECISION.name)

    @pytest.fixture
    def is_fraud(self, holdout_path):
        return [line.endswith("fraud") for line in holdout_path.read_text().splitlines()[1:]]

    def test_score_matches_predictions(self, holdout_run, holdout_path, is_fraud):
        expected = sklearn.metrics.average_precision_score(is_fraud, bench.predict(holdout_run, holdout_path).fraud)
        assert holdout_run.summary.test_score[0] == pytest.approx(expected)

    def test_dummy_average_precision_equals_prevalence(self, holdout_run, is_fraud):
        assert holdout_run.summary.trivial_score[0] == pytest.approx(np.mean(is_fraud))


@pytest.mark.integration
class TestImbalancedClasses:
    @pytest.fixture(scope="class")
    @classmethod
    def default_metric_run(cls, train_on_table, fraud_path):
        return train_on_table(fraud_path)

    def test_summary_uses_balanced_accuracy(self, default_metric_run):
        tables = (default_metric_run.summary, default_metric_run.baselines)
        best_score = max(table.balanced_accuracy[0] for table in tables)
        findings = build_summary(ReportData([default_metric_run])).findings
        assert f"test balanced accuracy {best_score:.1%}" in findings[0]
        assert "dummy baseline scores 50.0%" in findings[1]

    def test_score_column_remains_accuracy(self, default_metric_run):
        assert default_metric_run.summary.test_score[0] == default_metric_run.summary.accuracy[0] > 0.9

    def test_runs_with_different_metrics_are_not_compared(self, default_metric_run, train_on_table, fraud_path):
        roc_auc_run = train_on_table(fraud_path, epochs=1, metric="roc_auc")
        assert bench.compare(default_metric_run, roc_auc_run).changes[-1].verdict == "not judged"

    def test_resuming_with_different_metric_is_rejected(self, default_metric_run, train_on_table, fraud_path):
        with pytest.raises(BadInputError, match=r"metric differs \(stored None, requested \w+\)"):
            train_on_table(fraud_path, metric="roc_auc", out=default_metric_run.folder)


def test_regression_metric_is_rejected_for_classification(run, fraud_path):
    with pytest.raises(BadInputError, match="does not apply to classification"):
        run(dataset=fraud_path, target="y", metric="mae")


def test_roc_auc_is_rejected_for_single_class_test_split(run, tmp_path):
    # The split is by the time column `t`, and the last 200 rows have one class.
    table = make_numeric_table(300).assign(t=range(300), y=["yes", "no"] * 50 + ["no"] * 200)
    with pytest.raises(BadInputError, match="ROC AUC is undefined"):
        run(dataset=write_table(tmp_path, table), target="y", metric="roc_auc")
