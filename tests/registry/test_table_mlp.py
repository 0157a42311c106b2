"""The `mlp-table` model, which embeds numeric columns."""

import numpy as np
import pandas as pd
import pytest

import bench
from tables import make_numeric_table
from trials import make_trial_requests, train_in_process

pytestmark = pytest.mark.usefixtures("no_html_report", "in_process_model_stats")


def train_models(run_directory, models, table, **options):
    requests = make_trial_requests(run_directory, models=models, dataset=table, target="y", no_boosting=True, **options)
    return [train_in_process(request) for request in requests]


@pytest.mark.integration
def test_embeddings_reduce_error_on_step_function(tmp_path):
    table = make_numeric_table(2000)
    table["y"] = 10 * (table.a * 3 // 1 % 2) + table.b
    mlp_record, embedding_record = train_models(tmp_path, "mlp-256,mlp-table", table, epochs=15)
    assert embedding_record.test_score < 0.8 * mlp_record.test_score


@pytest.fixture(scope="module")
def cross_validation_run(shared_run, house_table):
    table = house_table.assign(area=house_table.area.mask(house_table.index % 9 == 0))
    return shared_run(
        "mlp-table", dataset=table[["garage", "area", "rooms", "price"]], target="price", folds=2, epochs=1
    )


def test_only_numeric_columns_are_embedded_in_each_fold(cross_validation_run):
    embedded_indices = [module.embedding.positions.tolist() for module in cross_validation_run.model().modules]
    assert embedded_indices == [[0, 5]] * 2  # The indices of `area` and `rooms`; columns are sorted by name.


def test_trial_parameter_count_matches_model_stats(cross_validation_run):
    assert set(cross_validation_run.summary.params) == set(cross_validation_run.sizes.params)


def test_categorical_table_trains_without_embedding(run):
    table = pd.DataFrame(np.random.default_rng(0).choice(["red", "green", "blue"], (400, 6)), columns=list("abcdef"))
    result = run("mlp-table", dataset=table.assign(y=table.a == table.b), target="y", epochs=20)
    assert result.summary.test_score[0] > 0.85
    assert result.model().module.embedding is None


def test_image_dataset_is_rejected(tmp_path):
    with pytest.raises(bench.BadInputError, match="mlp-table requires a table"):
        make_trial_requests(tmp_path, models="mlp-table", dataset="digits")


@pytest.fixture(scope="module")
def noisy_label_table():
    table = make_numeric_table(300)
    return table.assign(y=np.where(table.a + make_numeric_table(300, seed=1).a > 0, "yes", "no"))


@pytest.mark.integration
def test_best_epoch_minimizes_loss_by_default(tmp_path, noisy_label_table):
    (record,) = train_models(tmp_path, "mlp-table", noisy_label_table, epochs=20)
    assert record.best_epoch - 1 == np.argmin([epoch.val_loss for epoch in record.curve])


@pytest.mark.integration
def test_best_epoch_maximizes_explicit_metric(tmp_path, noisy_label_table):
    (record,) = train_models(tmp_path, "mlp-table", noisy_label_table, epochs=20, metric="accuracy")
    assert record.val_score == max(epoch.val_score for epoch in record.curve)
    assert record.recipe.keep == "best"
