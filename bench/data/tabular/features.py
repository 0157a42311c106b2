"""Encode table columns as model inputs. The fitted parameters are plain data, so they are stored without pickle."""

import warnings
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import stats

from bench.data.tabular.parsers import is_categorical
from bench.storage.checkpoints import CategoricalFeature, Feature, NumericFeature, TableEncoding
from bench.storage.data_info import Column, ColumnType, DataInfo

# Maximum number of one-hot encoded categories per column, by frequency. A column with more is also target-encoded.
MAX_CATEGORIES = 64
_MAX_TARGET_ENCODED_CLASSES = 32  # Maximum number of classes, by frequency, that get a target encoding input.
_TARGET_ENCODING_FOLDS = 10
_MAX_POWER_FIT_SAMPLES = 20_000
_MAX_Z_SCORE = 5.0  # Standardized inputs are clipped to this magnitude, so that an outlier cannot dominate.
_MONTHS = "January February March April May June July August September October November December"
_WEEKDAYS = "Thursday Friday Saturday Sunday Monday Tuesday Wednesday"  # Day 0, 1970-01-01, was a Thursday.


def compute_feature_layout(frame: pd.DataFrame, columns: list[Column], num_outputs: int) -> TableEncoding:
    """Return the input features for `columns`. Only their widths are fitted."""
    return TableEncoding(
        [
            _fit_categorical_feature(name, values, num_outputs)
            if is_categorical(values)
            else _make_unscaled_feature(name, values)
            for name, values in _iter_feature_series(frame, columns)
        ]
    )


def fit_transform_features(
    frame: pd.DataFrame, info: DataInfo, targets: np.ndarray, train_indices: np.ndarray, power_transform: bool = True
) -> tuple[list[Feature], np.ndarray]:
    """Fit the features on the rows `train_indices` and encode all rows.

    Numeric columns are standardized, and categorical columns are one-hot encoded.
    """
    features: list[Feature] = []
    cross_fitted = {}
    end = 0
    for name, values in _iter_feature_series(frame.iloc[train_indices], info.columns):
        feature: Feature
        if is_categorical(values):
            feature = _fit_categorical_feature(name, values, info.outputs)
        else:
            feature = _fit_numeric_feature(name, values, power_transform)
        end += feature.width
        if isinstance(feature, CategoricalFeature) and feature.rare:
            target_encoding, cross_fitted[end] = _fit_target_encoding(values, targets[train_indices], info.outputs)
            feature = replace(feature, effects=target_encoding)
        features.append(feature)
    inputs = encode_features(frame, info.columns, features)
    for end, block in cross_fitted.items():
        inputs[train_indices, end - block.shape[1] : end] = block
    return features, inputs


def encode_features(frame: pd.DataFrame, columns: list[Column], features: list[Feature]) -> np.ndarray:
    series = dict(_iter_feature_series(frame, columns))
    inputs = np.zeros((len(frame), sum(feature.width for feature in features)), np.float32)
    start = 0
    for feature in features:
        block = inputs[:, start : start + feature.width]
        if isinstance(feature, CategoricalFeature):
            _encode_categorical_feature(series[feature.name], feature, block)
        else:
            _encode_numeric_feature(series[feature.name], feature, block)
        start += feature.width
    return inputs


def _iter_feature_series(frame: pd.DataFrame, columns: list[Column]) -> Iterator[tuple[str, pd.Series]]:
    """Yield the name and values of each column of `frame`, and of each component of a date or time column."""
    by_name = {column.name: column for column in columns}
    for name, values in frame.items():
        yield name, values
        column = by_name[name]
        if column.kind is ColumnType.DATE:
            seconds = (values.to_numpy() * 86_400).round()
            days = seconds // 86_400
            months = np.nan_to_num(days).astype("datetime64[D]").astype("datetime64[M]").astype(int)
            yield f"{name}\nmonth", _make_cyclic_categorical(np.where(np.isnan(days), np.nan, months), _MONTHS.split())
            yield f"{name}\nweekday", _make_cyclic_categorical(days, _WEEKDAYS.split())
            if column.has_time:
                hours = seconds % 86_400 / 3600
                yield f"{name}\ntime", pd.Series(hours)
                yield f"{name}\nhour", _categorize_hours(hours)
        elif column.kind is ColumnType.TIME:
            yield f"{name}\nhour", _categorize_hours(values.to_numpy())


def _categorize_hours(hours: np.ndarray) -> pd.Series:
    return _make_cyclic_categorical(hours // 1, [f"{hour:02}" for hour in range(24)])


def _make_cyclic_categorical(counts: np.ndarray, names: list[str]) -> pd.Series:
    codes = np.nan_to_num(counts % len(names), nan=-1).astype(int)
    return pd.Series(pd.Categorical.from_codes(codes, names).reorder_categories(sorted(names)))


def _fit_categorical_feature(name: str, values: pd.Series, num_outputs: int) -> CategoricalFeature:
    counts = values.value_counts().sort_index().sort_values(ascending=False, kind="stable")
    observed = counts[counts > 0].index.tolist()
    most_frequent = observed[:MAX_CATEGORIES]
    has_missing = bool(values.isna().any())
    has_rare = len(observed) > MAX_CATEGORIES
    width = len(most_frequent) + int(has_missing) + has_rare * (1 + _count_target_encoding_inputs(num_outputs))
    return CategoricalFeature(name, width, most_frequent, gaps=has_missing, rare=has_rare)


def _count_target_encoding_inputs(num_outputs: int) -> int:
    return 1 if num_outputs == 2 else min(num_outputs, _MAX_TARGET_ENCODED_CLASSES)


def _fit_target_encoding(
    values: pd.Series, targets: np.ndarray, num_outputs: int
) -> tuple[dict[str, list[float]], np.ndarray]:
    """Return the smoothed mean of the standardized target per category, and the out-of-fold encoding per row."""
    from sklearn.model_selection import KFold
    from sklearn.preprocessing import TargetEncoder

    target_matrix = targets[:, None]
    if num_outputs > 1:
        classes_by_frequency = np.argsort(-np.bincount(targets, minlength=num_outputs), kind="stable")
        target_matrix = target_matrix == classes_by_frequency[: _count_target_encoding_inputs(num_outputs)]
    codes = values.cat.codes.to_numpy()[:, None]
    by_value, by_row = [], []
    for target in target_matrix.T.astype(float):
        # Do not shuffle: rows are sorted by hash, so duplicates are adjacent and stay in the same fold.
        encoder = TargetEncoder(target_type="continuous", cv=KFold(_TARGET_ENCODING_FOLDS))
        by_row.append(encoder.fit_transform(codes, (target - target.mean()) / (target.std() or 1))[:, 0])
        by_value.append(encoder.encodings_[0])
    names = np.append(values.cat.categories.to_numpy(object), "")[encoder.categories_[0]]
    return dict(zip(names, np.transpose(by_value).round(5).tolist(), strict=True)), np.transpose(by_row)


def _encode_categorical_feature(values: pd.Series, feature: CategoricalFeature, block: np.ndarray) -> None:
    """Write the encoding of `values` into `block`. A value for which `feature` has no input gets no one-hot bit."""
    no_input = -1
    missing_input = len(feature.categories) if feature.gaps else no_input
    rare_input = len(feature.categories) + feature.gaps if feature.rare else no_input
    input_indices = values.cat.set_categories(feature.categories).cat.codes.to_numpy().astype(int)
    input_indices[input_indices < 0] = rare_input
    input_indices[values.isna().to_numpy()] = missing_input
    has_input = input_indices != no_input
    block[has_input, input_indices[has_input]] = 1
    if feature.effects:
        unseen = [0.0] * (feature.width - rare_input - 1)
        encodings = np.array([feature.effects.get(value, unseen) for value in [*values.cat.categories, ""]])
        block[:, rare_input + 1 :] = encodings[values.cat.codes.to_numpy()]


def _count_numeric_inputs(values: pd.Series) -> int:
    return 2 if values.isna().any() else 1


def _make_unscaled_feature(name: str, values: pd.Series) -> NumericFeature:
    return NumericFeature(name, _count_numeric_inputs(values), centre=0, spread=1, power=1, mean=0, deviation=1)


def _fit_numeric_feature(name: str, values: pd.Series, power_transform: bool) -> NumericFeature:
    observed = values.dropna().to_numpy() if values.notna().any() else np.zeros(1)
    median = float(np.median(observed))
    scale = float(observed.std()) or 1.0
    scaled = (observed - median) / scale
    power = _fit_yeo_johnson_power(scaled[:_MAX_POWER_FIT_SAMPLES]) if power_transform else 1.0
    transformed = stats.yeojohnson(scaled, power)
    mean = float(transformed.mean())
    std = float(transformed.std()) or 1.0
    return NumericFeature(name, _count_numeric_inputs(values), median, scale, power, mean, std)


def _fit_yeo_johnson_power(scaled: np.ndarray) -> float:
    from sklearn.preprocessing import PowerTransformer

    if len(np.unique(scaled)) <= 2:
        return 1.0
    with warnings.catch_warnings(action="ignore"):
        (power,) = PowerTransformer(standardize=False).fit(scaled[:, None]).lambdas_
    return float(np.clip(power, -1, 3))


def _encode_numeric_feature(values: pd.Series, feature: NumericFeature, block: np.ndarray) -> None:
    scaled = (values.fillna(feature.centre).to_numpy() - feature.centre) / feature.spread
    transformed = stats.yeojohnson(scaled.clip(-1e6, 1e6), feature.power)
    standardized = (transformed - feature.mean) / feature.deviation
    block[:, 0] = standardized.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)
    block[:, 1:] = values.isna().to_numpy()[:, None]
