"""Utilities that generate synthetic tables and load them as a run does."""

import numpy as np
import pandas as pd

from bench.reporting.method import summarize_dataset
from datafiles import load_test_dataset


def make_numeric_table(row_count, column_names="abc", seed=0):
    return pd.DataFrame(
        np.random.default_rng(seed).normal(size=(row_count, len(column_names))).round(3), columns=list(column_names)
    )


def make_noise(row_count, seed=1):
    return np.random.default_rng(seed).normal(0, 10, row_count).round(1)


def make_visits_table(patient_count=40, visits_per_patient=50, seed=0):
    """Return a table whose target is a per-patient random effect, which is unpredictable for unseen patients."""
    rng = np.random.default_rng([seed, 2])
    patient_indices = np.repeat(np.arange(patient_count), visits_per_patient)
    targets = rng.normal(500, 100, patient_count)[patient_indices] + rng.normal(0, 10, len(patient_indices))
    age = rng.integers(30, 80, patient_count)[patient_indices]
    return make_numeric_table(len(patient_indices), seed=seed).assign(
        patient_id=patient_indices + 1, age=age, y=targets.round(1)
    )


def make_random_walk_table(day_count=2000):
    return make_numeric_table(day_count).assign(
        day=pd.date_range("2020-01-01", periods=day_count), y=(1000 + make_noise(day_count).cumsum()).round(1)
    )


def write_table(directory, content, name="table.csv", **options):
    path = directory / name
    path.parent.mkdir(exist_ok=True)
    if isinstance(content, pd.DataFrame):
        content.to_csv(path, **{"index": False} | options)
    else:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def load_table(directory, content, target="y", **options):
    return load_test_dataset(write_table(directory, content), target=target, **options)


def format_summary_and_warnings(dataset):
    """Return the summary and warnings for `dataset` that the CLI prints before training."""
    return "\n".join([*summarize_dataset(dataset.info), *dataset.info.caveats])


def get_column_types(dataset):
    return {column.name: column.kind for column in dataset.info.columns}
