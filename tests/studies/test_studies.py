import html
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest

import bench
from bench.analysis.diagnostics import compute_perturbed_accuracy
from bench.registry.lookup import get_dataset_registry
from bench.storage.records import Perturbation
from bench.studies import get_studies
from bench.studies.ablations import ABLATION_STEPS
from bench.studies.mlp_vs_cnn import find_epoch_count_for_budget
from bench.studies.regression import CUBIC
from bench.studies.study import StudyResults


@pytest.fixture(scope="module")
def run_study(tmp_path_factory):
    def run_on_cpu(name, **options):
        return bench.study(name, out=tmp_path_factory.mktemp(name), device="cpu", quiet=True, **options)

    return run_on_cpu


def get_conclusion(study_run):
    return study_run.results.study.findings[0]


@pytest.mark.integration
class StudyTests:
    """The tests for every study. A subclass defines the class-scoped fixture `study_run`."""

    @pytest.fixture
    def study_results(self, study_run):
        return StudyResults(study_run.results)

    def test_study_reaches_conclusion(self, study_run):
        assert not study_run.failures
        assert "No conclusion" not in get_conclusion(study_run)

    def test_summary_shows_claim_setup_chart_and_conclusion(self, study_run):
        record = study_run.results.study
        expected_texts = [record.title, record.claim, record.method, record.charts[0].title, record.findings[0]]
        header = study_run.report.read_text(encoding="utf-8").partition("<header")[2].partition("</header>")[0]
        assert all(expected_texts)
        assert re.search(".*".join(map(re.escape, expected_texts)), html.unescape(header), re.DOTALL)


class TestWeightDecay(StudyTests):
    @pytest.fixture(scope="class")
    @classmethod
    def study_run(cls, run_study):
        return run_study("weight-decay")

    @pytest.mark.parametrize("field", ["test_score", "weight_norm"])
    def test_weight_decay_reduces_error_and_norm(self, study_run, field):
        unregularized, regularized = study_run.results.trials.values()
        assert getattr(regularized, field) < getattr(unregularized, field) / 10

    def test_claim_holds(self, study_run):
        assert get_conclusion(study_run).startswith("The claim holds.")


class TestPolynomial(StudyTests):
    @pytest.fixture(scope="class")
    @classmethod
    def study_run(cls, run_study):
        return run_study("polynomial")

    @pytest.fixture
    def scores(self, study_run):
        return study_run.summary.set_index("arm")

    def test_degree_1_underfits(self, scores):
        assert scores.train_score["degree 1"] > 1

    def test_degree_3_generalizes(self, scores):
        assert scores.test_score["degree 3"] < 0.15

    def test_degree_19_overfits(self, scores):
        assert scores.train_score["degree 19"] < scores.train_score["degree 3"]
        assert scores.test_score["degree 19"] > 0.15

    def test_datasets_have_no_caveats(self, study_run):
        assert not any(info.caveats for info in study_run.results.datasets.values())

    def test_chart_plots_fitted_cubic(self, study_run):
        points = [point for point in study_run.results.study.charts[0].points if point.series == "degree 3"]
        assert points
        assert [point.y for point in points] == pytest.approx([CUBIC(point.x) for point in points], abs=0.3)

    def test_claim_holds(self, study_run):
        assert get_conclusion(study_run).startswith("The claim holds.")


class TestUndertrainedPolynomial(StudyTests):
    @pytest.fixture(scope="class")
    @classmethod
    def study_run(cls, run_study):
        return run_study("polynomial", epochs=1)

    def test_claim_fails(self, study_run):
        assert get_conclusion(study_run).startswith("The claim fails.")


class TestInitialization(StudyTests):
    @pytest.fixture(scope="class")
    @classmethod
    def study_run(cls, run_study):
        return run_study("initialisation", epochs=1)

    def test_only_he_initialization_avoids_vanishing_gradient(self, study_run):
        small, xavier, he = (record.layer_probe[0].gradient for record in study_run.results.trials.values())
        assert small * 1e6 < xavier < he / 10

    def test_claim_holds(self, study_run):
        assert get_conclusion(study_run).startswith("The claim holds.")


class TestActivations(StudyTests):
    @pytest.fixture(scope="class")
    @classmethod
    def study_run(cls, run_study):
        return run_study("activations", dataset="digits", epochs=10)

    def test_every_activation_is_trained(self, study_results):
        activations = {group.model_stats.arguments.get("activation") for group in study_results.groups}
        assert activations == {"relu", "sigmoid", "tanh", "none", None}

    def test_linear_model_uses_same_recipe(self, study_results):
        linear_trial = study_results("linear", "one layer").trials[0]
        assert linear_trial.recipe == study_results("mlp-256", "none").trials[0].recipe

    def test_each_activation_has_distinct_loss(self, study_results):
        assert len({group.trials[0].curve[-1].val_loss for group in study_results.groups}) == 5

    def test_relu_has_lower_loss_than_identity(self, study_results):
        relu, identity = (study_results("mlp-256", label).trials[0].curve[-1] for label in ("relu", "none"))
        assert relu.val_loss < identity.val_loss

    def test_conclusion_reports_relu_score(self, study_run, study_results):
        assert f"with ReLU {study_results('mlp-256', 'relu').score.value:.1%}" in get_conclusion(study_run)


class TestDropout(StudyTests):
    @pytest.fixture(scope="class")
    @classmethod
    def study_run(cls, run_study):
        return run_study("dropout", dataset="digits", epochs=3)

    @pytest.fixture
    def trials(self, study_run):
        return list(study_run.results.trials.values())

    def test_training_loss_increases_with_dropout(self, trials):
        losses = [trial.curve[-1].train_loss for trial in trials]
        assert len(losses) == 4
        assert losses == sorted(set(losses))

    def test_other_regularization_is_disabled(self, trials):
        assert {(trial.recipe.weight_decay, trial.recipe.keep) for trial in trials} == {(0, "last")}

    def test_conclusion_reports_generalization_gap(self, study_run, trials):
        gaps = [100 * (trial.train_score - trial.test_score) for trial in trials]
        assert f"from {gaps[0]:.1f} to {gaps[2]:.1f} points" in get_conclusion(study_run)


def get_perturbed_accuracy(group, perturbation):
    return compute_perturbed_accuracy(group, perturbation).value


class TestShift(StudyTests):
    @pytest.fixture(scope="class")
    @classmethod
    def study_run(cls, run_study):
        return run_study("shift", dataset="digits", epochs=3)

    @pytest.mark.parametrize("model", ["mlp", "cnn"])
    def test_translation_reduces_accuracy(self, study_results, model):
        group = study_results(model, "not augmented")
        assert get_perturbed_accuracy(group, Perturbation.NONE) == group.score.value
        assert group.score.value > get_perturbed_accuracy(group, Perturbation.TRANSLATE_2) + 0.2

    @pytest.mark.parametrize("model", ["mlp", "cnn"])
    def test_augmentation_improves_translated_accuracy(self, study_results, model):
        baseline, augmented = (study_results(model, label) for label in ("not augmented", "augmented"))
        baseline_accuracy = get_perturbed_accuracy(baseline, Perturbation.TRANSLATE_1)
        assert get_perturbed_accuracy(augmented, Perturbation.TRANSLATE_1) > baseline_accuracy + 0.1

    def test_conclusion_reports_retained_accuracy(self, study_run, study_results):
        group = study_results("cnn", "not augmented")
        retained_fraction = get_perturbed_accuracy(group, Perturbation.TRANSLATE_4) / group.score.value
        assert f"the CNN retains {retained_fraction:.0%}" in get_conclusion(study_run)


@pytest.mark.slow
class TestMatchedBudgets(StudyTests):
    SIZES = ("small", "medium", "large")

    @pytest.fixture(scope="class")
    @classmethod
    def study_run(cls, run_study, tmp_path_factory, make_labeled_images, write_image_directories):
        image_directory = write_image_directories(tmp_path_factory.mktemp("photos"), make_labeled_images())
        return run_study("matched", dataset=image_directory, epochs=1)

    @pytest.mark.parametrize("size", SIZES)
    def test_trained_parameters_match(self, study_results, size):
        mlp_trial = study_results("mlp", f"{size} equal trained parameters").trials[0]
        assert mlp_trial.trained_params == pytest.approx(study_results("cnn", size).trials[0].trained_params, rel=0.01)

    @pytest.mark.parametrize("size", SIZES)
    def test_flops_match(self, study_results, size):
        mlp_stats = study_results("mlp", f"{size} equal FLOPs").model_stats
        assert mlp_stats.flops == pytest.approx(study_results("cnn", size).model_stats.flops, rel=0.01)

    @pytest.mark.parametrize("size", SIZES)
    def test_equal_time_trial_uses_flop_matched_model(self, study_results, size):
        expected_stats = study_results("mlp", f"{size} equal FLOPs").model_stats
        assert study_results("mlp", f"{size} equal seconds").model_stats == expected_stats

    def test_table_reports_score_difference_per_pair(self, study_run, study_results):
        differences = [row[-1].value for row in study_run.results.study.tables[0].rows]
        cnn, mlp = study_results("cnn", "small"), study_results("mlp", "small equal trained parameters")
        assert len(differences) == 9
        assert differences[0] == pytest.approx(cnn.score.value - mlp.score.value, abs=0.001)


@pytest.mark.parametrize("budget_seconds,expected_epochs", [(1, 1), (9, 3), (16, 10), (44, 30)])
def test_epoch_count_accounts_for_slower_detail_epochs(budget_seconds, expected_epochs):
    # Setup takes 2 s, a low-pass filtered epoch 1 s, and an unfiltered epoch 5 s.
    curve = [SimpleNamespace(seconds=seconds) for seconds in (3, 4, 9)]
    trial = SimpleNamespace(curve=curve, train_seconds=9, recipe=bench.Recipe(epochs=3, detail_fraction=0.1))
    assert find_epoch_count_for_budget(trial, budget_seconds) == expected_epochs


class TestPermutedPixels(StudyTests):
    @pytest.fixture(scope="class")
    @classmethod
    def study_run(cls, run_study):
        return run_study("permuted-pixels", dataset="digits", epochs=3)

    def test_permutation_preserves_split_sizes(self, study_run):
        original, permuted = study_run.results.datasets.values()
        assert original.counts == permuted.counts

    def test_mlp_accuracy_is_permutation_invariant(self, study_results):
        original, permuted = (study_results("mlp", label).score.value for label in ("original", "permuted"))
        assert original == pytest.approx(permuted, abs=0.04)


class TestRecipeAblation(StudyTests):
    @pytest.fixture(scope="class")
    @classmethod
    def study_run(cls, run_study):
        return run_study("recipe", dataset="digits", epochs=1)

    def test_last_step_equals_tuned_recipe(self, study_run, run, no_html_report):
        last_recipes = {trial.model: trial.recipe for trial in study_run.results.trials.values()}
        tuned_trials = run(list(ABLATION_STEPS), epochs=1).results.trials.values()
        assert last_recipes == {trial.model: trial.recipe for trial in tuned_trials}


class TestPrecision(StudyTests):
    @pytest.fixture(scope="class")
    @classmethod
    def study_run(cls, run_study):
        with pytest.MonkeyPatch.context() as patch:
            # tests/timing covers compilation, the stopping rule and the reference workloads.
            patch.setenv("TORCHDYNAMO_DISABLE", "1")
            patch.setattr("bench.timing.sampling.MAX_REPLICATES", 2)
            patch.setattr("bench.timing.matrix._REPLICATES_PER_BUDGET", 1000)
            patch.setattr("bench.timing.engine.REFERENCE_WORKLOADS", {})
            return run_study("precision", dataset="digits", epochs=1)

    def test_unsupported_mode_is_reported(self, study_run):
        statuses = study_run.summary.set_index(["model", "arm"]).status
        assert statuses["cnn", "fp32"] == "ok"
        assert statuses["cnn", "compile"].startswith("unsupported")


class TestClaims(StudyTests):
    @pytest.fixture(scope="class")
    @classmethod
    def study_run(cls, run_study):
        """The study with `digits` registered as Fashion-MNIST, and with CIFAR-100 unavailable."""
        registry = get_dataset_registry()
        digits = registry["digits"]
        missing_source = replace(digits.sources[0], patterns=("absent",))
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(registry, "cifar100", replace(digits, name="cifar100", sources=(missing_source,)))
            patch.setitem(registry, "fashion-mnist", replace(digits, name="fashion-mnist"))
            return run_study("claims", epochs=2)

    def test_conclusion_counts_only_available_datasets(self, study_run):
        assert "Of 2 expected scores" in get_conclusion(study_run)

    def test_unavailable_datasets_are_not_measured(self, study_run):
        assert study_run.report.read_text(encoding="utf-8").count("not measured: no data") == 6


def test_synthetic_study_rejects_dataset_option(cli):
    status, output = cli("study", "polynomial", "--dataset=digits")
    assert status == 2
    assert "does not accept --dataset" in output


def test_unknown_study_suggests_valid_names(cli):
    status, output = cli("study", "dropuot")
    assert status == 2
    assert "Did you mean dropout" in output
    assert all(name in output for name in get_studies())
