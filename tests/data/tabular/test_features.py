"""Tests of encoding table columns as model inputs."""

import numpy as np
import pandas as pd
import pytest

from bench.data.tabular.features import MAX_CATEGORIES, encode_features, fit_transform_features
from bench.storage.data_info import Column, ColumnType, DataInfo, DatasetType
from bench.tasks import REGRESSION


def encode_column(train_values, column_type, new_values=None, targets=None, num_outputs=1, **column_fields):
    """Fit an encoder on `train_values`, and return the encoding of `new_values`, or by default of `train_values`."""
    columns = [Column("x", column_type, 0, **column_fields)]
    info = DataInfo("", DatasetType.TABLE, REGRESSION, [], num_outputs, columns=columns)
    dtype = "category" if column_type is ColumnType.CATEGORY else float
    indices = np.arange(len(train_values))
    features, inputs = fit_transform_features(
        pd.DataFrame({"x": train_values}, dtype=dtype), info, indices if targets is None else targets, indices
    )
    return encode_features(pd.DataFrame({"x": new_values}, dtype=dtype), columns, features) if new_values else inputs


def test_missing_number_is_imputed_with_median():
    inputs = encode_column([1, 2, 9, np.nan], ColumnType.NUMBER)
    assert inputs[3, 0] == inputs[1, 0]


def test_missing_number_sets_indicator():
    assert encode_column([1, 2, 9, np.nan], ColumnType.NUMBER)[:, 1].tolist() == [0, 0, 0, 1]


def test_outlier_is_clipped():
    assert encode_column([0, 1, 0, 1], ColumnType.NUMBER, new_values=[1e9, -1e9]).tolist() == [[5], [-5]]


def test_missing_and_rare_categories_have_separate_indicators():
    frequent_categories = [f"c{index}" for index in range(MAX_CATEGORIES)]
    one_hot = encode_column([*frequent_categories * 2, None, "rare1", "rare2"], ColumnType.CATEGORY)[:, :-1]
    assert (one_hot.sum(1) == 1).all()
    assert one_hot.argmax(1)[-3:].tolist() == [MAX_CATEGORIES, MAX_CATEGORIES + 1, MAX_CATEGORIES + 1]


@pytest.mark.parametrize("unseen_value", ["c", None])
def test_unseen_category_encodes_as_zeros(unseen_value):
    assert encode_column(["a", "b"], ColumnType.CATEGORY, new_values=["b", unseen_value]).tolist() == [[0, 1], [0, 0]]


@pytest.mark.parametrize("num_outputs,encoding_width", [(1, 1), (2, 1), (3, 3)])
def test_target_encoding_separates_rare_categories(num_outputs, encoding_width):
    codes = np.random.default_rng(0).permutation(3000) % 300
    targets = codes % max(num_outputs, 2)
    new_values = ["c298", "c299", "unseen"]
    inputs = encode_column([f"c{code}" for code in codes], ColumnType.CATEGORY, new_values, targets, num_outputs)
    assert inputs.shape[1] == MAX_CATEGORIES + 1 + encoding_width
    assert np.abs(inputs[0] - inputs[1]).max() > 1
    assert not inputs[2, -encoding_width:].any()


def test_target_encoding_does_not_leak_target():
    rng = np.random.default_rng(0)
    targets = rng.normal(size=2000)
    inputs = encode_column([f"c{code}" for code in rng.integers(1000, size=2000)], ColumnType.CATEGORY, targets=targets)
    assert abs(np.corrcoef(inputs[:, -1], targets)[0, 1]) < 0.1


def test_date_adds_month_and_weekday_features():
    assert encode_column(list(range(365)), ColumnType.DATE).shape == (365, 1 + 12 + 7)


def test_datetime_adds_time_of_day_features():
    inputs = encode_column(list(np.arange(24 * 365) / 24), ColumnType.DATE, has_time=True)
    assert inputs.shape[1] == 1 + 12 + 7 + 1 + 24
