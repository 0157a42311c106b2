import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import bench
from bench import BadInputError, Recipe
from bench.recipes import defaults
from bench.storage.run_directory import WriteError, acquire_run_directory, get_checkpoint_path
from shared_runs import copy_run, create_plan

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("no_html_report")]
BLANK_IMAGES = np.zeros((1, 8, 8), np.uint8)
SCALED_MODEL_SOURCE = """
import math
from torch import nn
from helper import SCALE

class Net(nn.Linear):
    def forward(self, x):
        return super().forward(x.reshape(len(x), -1) * SCALE)

def build(input_shape, outputs):
    return Net(math.prod(input_shape), outputs)
"""


@pytest.fixture(scope="module")
def two_seed_run(shared_run):
    return shared_run(epochs=1, seeds="0,1")


@pytest.fixture
def finished_run(two_seed_run, tmp_path):
    """Return a private copy of a run of `linear` with 1 epoch and the seeds 0 and 1."""
    return copy_run(two_seed_run, tmp_path)


def test_resume_adds_models_and_seeds(run, finished_run):
    resumed_run = run("linear,mlp-256", epochs=1, seeds="0,2", out=finished_run.folder)
    new_names = resumed_run.results.trials.keys() - finished_run.results.trials.keys()
    assert new_names == {"linear-seed2", "mlp-256-seed0", "mlp-256-seed2"}
    assert len(resumed_run.summary) == 5
    assert finished_run.results.trials.items() <= resumed_run.results.trials.items()


@pytest.mark.parametrize(
    "changed_options", [{"epochs": 2}, {"recipe": "plain"}, {"set": "lr=0.5"}, {"image_size": 9}, {"folds": 2}], ids=str
)
def test_conflicting_options_are_rejected(run, finished_run, changed_options):
    results_path = finished_run.folder / "results.json"
    original_content = results_path.read_bytes()
    with pytest.raises(BadInputError, match="contains a different run"):
        run(**{"epochs": 1, "out": finished_run.folder} | changed_options)
    assert results_path.read_bytes() == original_content


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory, make_labeled_images, write_image_directories):
    directory = tmp_path_factory.mktemp("project")
    (directory / "net.py").write_text(SCALED_MODEL_SOURCE)
    (directory / "helper.py").write_text("SCALE = 1")
    write_image_directories(directory / "data", make_labeled_images())
    return directory


@pytest.fixture(scope="module")
def project_options(project_directory):
    return {"models": f"{project_directory}/net.py:build", "dataset": project_directory / "data", "epochs": 1}


@pytest.fixture(scope="module")
def project_run(shared_run, project_options):
    result = shared_run(**project_options)
    assert not result.failures
    return result


@pytest.fixture
def resume_project(run, project_run, project_directory, project_options, tmp_path):
    """Yield a function that resumes a copy of `project_run`. Restore helper.py at teardown."""
    run_directory = copy_run(project_run, tmp_path).folder
    yield lambda **options: run(out=run_directory, **project_options | options)
    (project_directory / "helper.py").write_text("SCALE = 1")


def test_changed_imported_module_is_rejected(resume_project, project_directory):
    (project_directory / "helper.py").write_text("SCALE = 22")
    with pytest.raises(BadInputError, match="code of net has changed"):
        resume_project()


def test_changed_dataset_is_rejected(resume_project, project_directory, tmp_path):
    dataset_directory = shutil.copytree(project_directory / "data", tmp_path / "data")
    assert not resume_project(dataset=dataset_directory).failures
    Image.new("RGB", (12, 12)).save(dataset_directory / "cat" / "0.png")
    with pytest.raises(BadInputError, match="content of data has changed"):
        resume_project(dataset=dataset_directory)


def test_new_seed_uses_stored_recipe_after_default_changes(resume_project, project_options, monkeypatch):
    monkeypatch.setattr(defaults, "MATRIX_MUON_RECIPE", Recipe())
    assert create_plan(**project_options).trials[0].recipe.optimizer != "muon"
    old_trial, new_trial = resume_project(seeds="0,1").results.trials.values()
    assert old_trial.recipe.optimizer == "muon"
    assert new_trial.recipe == old_trial.recipe


def test_locked_directory_is_rejected(run, tmp_path):
    with acquire_run_directory(tmp_path / "locked", ""), pytest.raises(BadInputError, match="Another process"):
        run(out=tmp_path / "locked")


def test_directory_with_unrelated_files_is_rejected(run, tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(BadInputError, match="not a run"):
        run(out=tmp_path)


def test_resume_retries_only_crashed_trial(run, model_file, tmp_path):
    flag_path = tmp_path / "crash"
    flag_path.touch()
    models = [model_file("crashing", f"if len(x) > 2 and os.path.exists({str(flag_path)!r}): os._exit(3)"), "linear"]
    failed_run = run(models, epochs=1)
    assert failed_run.summary.status.tolist() == ["crashed: exit status 3", "ok"]
    assert failed_run.failures
    flag_path.unlink()
    resumed_run = run(models, epochs=1, out=failed_run.folder)
    assert not resumed_run.failures
    assert resumed_run.results.trials["linear-seed0"] == failed_run.results.trials["linear-seed0"]


def test_full_disk_error_preserves_results(run, finished_run, monkeypatch):
    def raise_disk_full(file_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(WriteError, match=r"No space left on device\. Earlier results are unaffected"):
        run(epochs=1, seeds="0,1,2", out=finished_run.folder)
    assert bench.load(finished_run.folder).summary.status.tolist() == ["ok", "ok"]
    assert not list(finished_run.folder.rglob("*.partial"))


def test_comment_edits_are_not_model_changes(run, model_file, tmp_path):
    model = model_file("net")
    model_path = tmp_path / "net.py"
    original_source = model_path.read_text()
    original_run = run(model, epochs=1)
    for seeds in ("0,1", "0,1,2"):
        model_path.write_text(f'"""Seeds {seeds}."""\n# Edited.\n{original_source}')
        assert len(bench.predict(original_run.folder, BLANK_IMAGES)) == 1
        resumed_run = run(model, epochs=1, seeds=seeds, out=original_run.folder)
        assert resumed_run.results.trials["net-seed0"] == original_run.results.trials["net-seed0"]
        assert not resumed_run.failures


def remove_last_weight(path):
    path.write_bytes(path.read_bytes()[:-4])


def clear_last_weight(path):
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))


for_each_corruption = pytest.mark.parametrize("corrupt_file", [remove_last_weight, clear_last_weight, Path.unlink])


def sort_trial_names(result):
    """Return the trial names of the run `result`, in descending order of validation score."""
    return [
        f"linear-seed{seed}" for seed in result.summary.sort_values("val_score", ascending=False, kind="stable").seed
    ]


@for_each_corruption
def test_predict_rejects_corrupt_checkpoint(finished_run, corrupt_file):
    best_name, _ = sort_trial_names(finished_run)
    corrupt_file(get_checkpoint_path(finished_run.folder, best_name))
    problem = "does not exist" if corrupt_file is Path.unlink else "is corrupt: .* is invalid"
    with pytest.raises(BadInputError, match=rf"{problem}\. Repeat the run's command"):
        bench.predict(finished_run, BLANK_IMAGES)


@for_each_corruption
def test_resume_retrains_only_corrupt_checkpoint(run, finished_run, corrupt_file):
    expected_predictions = bench.predict(finished_run, BLANK_IMAGES)
    best_name, other_name = sort_trial_names(finished_run)
    corrupt_file(get_checkpoint_path(finished_run.folder, best_name))
    resumed_run = run(epochs=1, seeds="0,1", out=finished_run.folder)
    assert bench.predict(resumed_run, BLANK_IMAGES).equals(expected_predictions)
    assert resumed_run.results.trials[other_name] == finished_run.results.trials[other_name]


def test_failed_retraining_preserves_stored_score(run, model_file, tmp_path):
    flag_path = tmp_path / "fail"
    model = model_file("failing", f"assert len(x) <= 4 or not os.path.exists({str(flag_path)!r})")
    original_run = run(model, epochs=1)
    remove_last_weight(get_checkpoint_path(original_run.folder, "failing-seed0"))
    flag_path.touch()
    resumed_run = run(model, epochs=1, out=original_run.folder)
    assert resumed_run.results.trials == original_run.results.trials
    assert "was not rebuilt: failed: AssertionError" in resumed_run.failures[0]
