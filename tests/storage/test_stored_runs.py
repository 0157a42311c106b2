"""Compatibility with runs from earlier releases. tests/fixtures/README.md describes them. Never regenerate them."""

import hashlib
import io
import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd
import pytest

import bench
from bench.config.declaration import declare_field, get_field_specs
from bench.config.specs import ModelInstanceSpec
from bench.gates.changes import SPEED, Verdict
from bench.modeling.fingerprinting import find_model_change
from bench.registry import lookup
from bench.registry.importing import compute_syntax_digest
from bench.reporting.formatting import PERTURBATION_LABELS
from bench.storage import migrations
from bench.storage.checkpoints import Fingerprint
from bench.storage.results import read_results, write_results
from bench.storage.serialization import from_dict
from bench.storage.status import KILLED

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
FIXTURE_RUNS = sorted(path.parent for path in FIXTURES.rglob("results.json"))
REFERENCE_RUNS = sorted(path.parent for path in ROOT.glob("reports/reference/*/results.json"))
for_each_stored_run = pytest.mark.parametrize(
    "run_directory", [*FIXTURE_RUNS, *REFERENCE_RUNS], ids=lambda path: f"{path.parent.name}/{path.name}"
)
RENAMED_KEYS = {
    "doubts": "caveats",
    "trivial": "dummy_scores",
    "disturbed": "perturbed_scores",
    "disturbed_samples": "perturbed_samples",
    "normalisation": "normalization",
}
RENAMED_FAMILIES = {
    "MLPs": "mlp",
    "convolutional networks with BatchNorm": "cnn_with_batch_norm",
    "other networks": "other",
}
# The options that created each run in fixtures/released, by directory.
RUN_OPTIONS = {
    "images": {"models": "mlp,cnn", "dataset": "digits", "set": "width=8"},
    "table": {"models": "mlp-256,linear", "dataset": "homes.csv", "target": "price", "log_target": True, "folds": 3},
    "format-2/images": {"models": "mlp,cnn,format-2/my_net.py:Net", "dataset": "digits", "set": "width=8"},
    "format-2/table": {"models": None, "dataset": "homes.csv", "target": "price", "set": "width=8"},
}


@pytest.fixture
def released_runs(tmp_path, monkeypatch):
    """Change the working directory to a copy of fixtures/released."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / "released", tmp_path / "released"))


def is_json_subset(old, new):
    """Return whether the JSON value `new` contains every value of `old` at the same path."""
    if isinstance(old, dict):
        return all(is_json_subset(value, new.get(key)) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_json_subset, old, new))
    return old == new


def apply_format_changes(json_object):
    """Return `json_object` with the renamed keys and values of the current format, independently of `migrations`."""
    json_object = {RENAMED_KEYS.get(key, key): value for key, value in json_object.items()}
    if "blocks" in json_object and "reference" in json_object:
        json_object["references"] = {"matrix product": json_object.pop("reference")}
    if isinstance(json_object.get("status"), str):
        outcome, _, reason = json_object["status"].partition(": ")
        json_object["status"] = {"outcome": outcome.replace(" ", "_"), "reason": reason}
    if "family" in json_object:
        json_object["family"] = RENAMED_FAMILIES.get(json_object["family"], json_object["family"])
    if "unchanged" in (scores := json_object.get("perturbed_scores") or {}):
        perturbations = {label: perturbation for perturbation, label in PERTURBATION_LABELS.items()}
        json_object["perturbed_scores"] = {perturbations[label]: score for label, score in scores.items()}
    return json_object


@for_each_stored_run
def test_migration_preserves_all_values(run_directory, tmp_path):
    write_results(tmp_path, read_results(run_directory))
    expected = json.loads((run_directory / "results.json").read_bytes(), object_hook=apply_format_changes)
    actual = json.loads((tmp_path / "results.json").read_bytes())
    assert is_json_subset(expected | {"format_version": migrations.FORMAT_VERSION}, actual)


@pytest.mark.parametrize("run_directory", FIXTURE_RUNS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_loaded_tables_match_stored_csv_files(run_directory):
    stored_run = bench.load(run_directory)
    for name in ("summary", "throughput", "sizes"):
        expected = pd.read_csv(run_directory / f"{name}.csv").dropna(axis=1, how="all")
        actual = pd.read_csv(io.StringIO(getattr(stored_run, name).to_csv()))[expected.columns]
        pd.testing.assert_frame_equal(actual, expected, check_dtype=False, check_column_type=False)


@pytest.mark.integration
@for_each_stored_run
def test_report_renders_charts(run_directory, tmp_path):
    assert bench.report(run_directory, out=tmp_path).read_text(encoding="utf-8").count("<svg viewBox") > 1


@for_each_stored_run
def test_report_merges_stored_and_current_runs(run_directory, digits_run, tmp_path):
    html = bench.report(digits_run, run_directory, out=tmp_path).read_text(encoding="utf-8")
    assert f"{run_directory.name})</th>" in html
    assert ">cutout</th>" in html


@for_each_stored_run
def test_compare_accepts_migrated_copy(run_directory, tmp_path):
    write_results(tmp_path, read_results(run_directory))
    comparison = bench.compare(run_directory, tmp_path)
    assert not comparison.regressed
    assert all(change.verdict.was_compared for change in comparison.changes)


def scale_step_times(benchmark, factor):
    replicates = [replace(timing, step_seconds=factor * timing.step_seconds) for timing in benchmark.rounds]
    return replace(benchmark, rounds=replicates)


def scale_test_score(record, factor):
    details = replace(record.test, hits=None, group_means=[factor * mean for mean in record.test.group_means])
    return replace(record, test_score=factor * record.test_score, test=details)


@for_each_stored_run
def test_compare_detects_injected_regression(run_directory, tmp_path):
    results = read_results(run_directory)
    results.cases = {name: scale_step_times(benchmark, 100) for name, benchmark in results.cases.items()}
    for name, record in results.trials.items():
        if record.status.ok:
            factor = 0 if results.datasets[record.dataset].metric.higher_is_better else 100
            results.trials[name] = scale_test_score(record, factor)
    write_results(tmp_path, results)
    comparison = bench.compare(run_directory, tmp_path)
    assert comparison.regressed
    expected_verdicts = {SPEED: Verdict.SLOWER} if results.cases else {}
    expected_verdicts |= {record.metric: Verdict.WORSE for record in results.trials.values()}
    verdicts = {
        (change.measure, change.verdict) for change in comparison.changes if change.measure in expected_verdicts
    }
    assert verdicts == set(expected_verdicts.items())


@pytest.mark.parametrize(
    "run_name,source,model",
    [
        ("images", "digits", "mlp"),
        ("images", "digits", "cnn"),
        ("table", "new.csv", "linear"),
        ("table", "new.csv", "mlp-256"),
        ("format-2/images", "digits", "mlp"),
        ("format-2/images", "digits", "cnn"),
        ("format-2/images", "digits", "format-2/my_net.py:Net"),
        ("format-2/table", "new.csv", "mlp"),
        ("format-2/table", "new.csv", "mlp-table"),
        ("format-2/table", "new.csv", "gradient-boosting"),
    ],
)
def test_predictions_match_released_predictions(released_runs, run_name, source, model):
    bench.predict(run_name, source, model, out="actual.csv", device="cpu")
    expected = pd.read_csv(f"{run_name}-{Path(model).stem}.csv")
    pd.testing.assert_frame_equal(pd.read_csv("actual.csv").iloc[:, : expected.shape[1]], expected, rtol=1e-5)


@pytest.mark.parametrize("run_name", RUN_OPTIONS)
def test_resume_adds_seeds_with_stored_recipes(released_runs, run, no_html_report, run_name):
    stored_trials = read_results(run_name).trials
    # The first run resumes the old format, and the second resumes the migrated directory.
    for seeds in ("0,1", "0,1,2"):
        resumed_run = run(**RUN_OPTIONS[run_name], epochs=2, seeds=seeds, out=run_name)
    trials = resumed_run.results.trials
    assert not resumed_run.failures
    assert stored_trials.items() <= trials.items()
    for stored_trial in stored_trials.values():
        new_name = stored_trial.name.replace("seed0", "seed2")
        if not (stored_trial.is_network or stored_trial.arguments):  # Format 1 stored no hyperparameters.
            assert new_name not in trials
        else:
            assert trials[new_name].recipe == stored_trial.recipe


def test_released_models_file_is_unchanged():
    content = json.dumps(json.loads(migrations.RELEASED_MODELS_PATH.read_bytes()))
    assert (
        hashlib.sha256(content.encode()).hexdigest()
        == "570d23ad4f16891ebad87ad99daee46b860af83af799f48a791be598552cf8c4"
    )


@pytest.mark.integration
def test_registry_models_match_released_fingerprints():
    for released_model in json.loads(migrations.RELEASED_MODELS_PATH.read_bytes()):
        spec = lookup.resolve_model_spec(released_model["name"])
        for serialized_fingerprint in released_model["fingerprints"]:
            fingerprint = from_dict(Fingerprint, serialized_fingerprint)
            assert find_model_change(lookup.load_model_entry(spec), ModelInstanceSpec(spec, (), 0), fingerprint) is None


@pytest.mark.parametrize(
    "run_name,source,model", [("images", "digits", "mlp"), ("format-2/table", "new.csv", "mlp-table")]
)
def test_predict_rejects_changed_registry_model(released_runs, edit_registry_model, run_name, source, model):
    edit_registry_model(model, "nn.ReLU", "nn.Tanh")
    with pytest.raises(bench.BadInputError, match=f"{model} has changed since the run: its outputs"):
        bench.predict(run_name, source, model, device="cpu")


@pytest.fixture
def edited_model_path(released_runs):
    path = Path("format-2/my_net.py")
    path.write_text(path.read_text().replace("GELU", "ReLU"))
    return path


def test_predict_warns_about_unverifiable_user_model(edited_model_path):
    with pytest.warns(bench.DataWarning, match="store no reference outputs to verify it"):
        bench.predict("format-2/images", "digits", f"{edited_model_path}:Net", device="cpu")


def test_resume_rejects_unverifiable_user_model(edited_model_path, run):
    with pytest.raises(bench.BadInputError, match="records only its source"):
        run(**RUN_OPTIONS["format-2/images"], epochs=2, out="format-2/images")


def test_format_1_boosting_model_cannot_be_loaded(released_runs):
    with pytest.raises(bench.BadInputError, match="did not save gradient-boosting"):
        bench.load("table").model("gradient-boosting")


def test_new_recipe_field_affects_digest_only_if_set(monkeypatch):
    @dataclass(frozen=True)
    class ExtendedRecipe(bench.Recipe):
        mixup: float = declare_field(0.0, "")

    monkeypatch.setattr(migrations, "RECIPE_FIELDS", get_field_specs(ExtendedRecipe))
    original_fields = migrations.get_recipe_digest_fields(bench.Recipe(lr=0.5))
    assert migrations.get_recipe_digest_fields(ExtendedRecipe(lr=0.5)) == original_fields
    assert migrations.get_recipe_digest_fields(ExtendedRecipe(lr=0.5, mixup=0.2)) != original_fields


def compute_edited_digest(entry, path, old, new, count=-1):
    """Return the syntax digest of a copy of `entry` at `path`, with `old` replaced by `new` up to `count` times."""
    source = entry.files[0].read_text(encoding="utf-8")
    assert old in source
    path.write_text(source.replace(old, new, count), encoding="utf-8")
    return compute_syntax_digest(replace(entry, files=(path,)))


def test_syntax_digest_ignores_comments_and_docstrings(tmp_path):
    for entry in lookup.get_model_registry().values():
        edited_digest = compute_edited_digest(entry, tmp_path / "model.py", '"""', '# A comment.\n"""Edited. ', 1)
        assert edited_digest == compute_syntax_digest(entry)


def test_syntax_digest_detects_code_changes(tmp_path):
    for entry in lookup.get_model_registry().values():
        assert compute_edited_digest(entry, tmp_path / "model.py", "outputs", "classes") != compute_syntax_digest(entry)


def test_format_1_killed_status_is_migrated(released_runs):
    document = json.loads(Path("table/results.json").read_bytes())
    document["trials"][0]["status"] = "out of memory, most likely: the system killed the process"
    Path("table/results.json").write_text(json.dumps(document))
    assert next(iter(read_results("table").trials.values())).status == KILLED


def test_format_1_unreadable_count_is_migrated():
    columns = read_results(FIXTURES / "released" / "table").datasets["homes"].columns
    assert {column.name: column.unreadable for column in columns if column.unreadable} == {"area": 2}
