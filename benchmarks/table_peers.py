"""Compare `mlp-table` and gradient boosting with RealMLP and CatBoost: python benchmarks/table_peers.py DATA

DATA must contain house-prices/ and tables/. The models run interleaved, on the same splits and with one thread.
Requires `pip install pytabkit catboost`. pytabkit imports `torch.jit.script`, which torch 2.16 lacks.
"""

import argparse
import logging
import tempfile
import time
import warnings
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import gmean
from sklearn.model_selection import train_test_split

import bench


class TableSpec(NamedTuple):
    file: str
    target: str
    task: str


TABLES = {
    "house-prices": TableSpec("house-prices/train.csv", "SalePrice", "regression"),
    "wine": TableSpec("tables/winequality-red.csv", "quality", "regression"),
    "adult": TableSpec("tables/adult-3000.csv", "target", "classification"),
    "concrete": TableSpec("tables/concrete.csv", "strength", "regression"),
    "bike": TableSpec("tables/bike.csv", "cnt", "regression"),
    "satellite": TableSpec("tables/satellite.csv", "Class", "classification"),
    "electrical-grid": TableSpec("tables/electrical-grid.csv", "stabf", "classification"),
}

ModelResult = tuple[str, float, float]  # Model name, test error and training time in seconds.


def load_and_split(data_directory: Path, table: TableSpec) -> list[pd.DataFrame]:
    frame = pd.read_csv(data_directory / table.file, sep=None, engine="python", encoding="utf-8-sig")
    if table.target == "SalePrice":
        frame["SalePrice"] = np.log(frame.SalePrice)
    return train_test_split(frame, test_size=0.2, random_state=0)


def evaluate_bench_models(
    train: pd.DataFrame, test: pd.DataFrame, table: TableSpec, seed: int
) -> Iterator[ModelResult]:
    with tempfile.TemporaryDirectory() as directory:
        train.to_csv(f"{directory}/train.csv", index=False)
        test.to_csv(f"{directory}/test.csv", index=False)
        run = bench.run(
            "mlp-table",
            dataset=f"{directory}/train.csv",
            test=f"{directory}/test.csv",
            split="random",
            target=table.target,
            task=table.task,
            seeds=seed,
            threads=1,
            device="cpu",
            measure="accuracy",
            out=f"{directory}/run",
            quiet=True,
        )
    for trial in (run.summary.iloc[0], run.baselines.iloc[0]):
        error = trial.test_score if table.task == "regression" else 1 - trial.test_score
        yield trial.model, error, trial.train_seconds


def evaluate_peer_models(train: pd.DataFrame, test: pd.DataFrame, table: TableSpec, seed: int) -> Iterator[ModelResult]:
    inputs = pd.concat([train, test], ignore_index=True)
    is_regression = table.task == "regression"
    target_column = inputs.pop(table.target)
    targets = target_column.to_numpy(float, copy=True) if is_regression else pd.factorize(target_column)[0]
    categorical_columns = list(inputs.select_dtypes(exclude="number"))
    inputs = inputs.fillna(train.median(numeric_only=True))
    inputs[categorical_columns] = inputs[categorical_columns].fillna("missing").astype(object).astype("category")
    for name, model in _build_peer_models(
        "Regressor" if is_regression else "Classifier", categorical_columns, seed
    ).items():
        start = time.perf_counter()
        model.fit(inputs[: len(train)], targets[: len(train)])
        seconds = time.perf_counter() - start
        predictions = np.ravel(model.predict(inputs[len(train) :]))
        test_targets = targets[len(train) :]
        yield (
            name,
            np.sqrt(np.mean((predictions - test_targets) ** 2))
            if is_regression
            else np.mean(predictions != test_targets),
            seconds,
        )


def _build_peer_models(estimator_type: str, categorical_columns: list[str], seed: int) -> dict[str, Any]:
    mlp_class = getattr(import_module("pytabkit"), f"RealMLP_TD_{estimator_type}")
    catboost_class = getattr(import_module("catboost"), f"CatBoost{estimator_type}")
    return {
        "RealMLP": mlp_class(n_threads=1, device="cpu", random_state=seed, verbosity=0),
        "CatBoost": catboost_class(
            thread_count=1, cat_features=categorical_columns, random_seed=seed, verbose=0, allow_writing_files=False
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--turns", type=int, default=3, help="number of repetitions, each with a different seed")
    parser.add_argument("--tables", default=",".join(TABLES))
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    rows = []
    for seed in range(options.turns):
        for name in options.tables.split(","):
            train, test = load_and_split(options.data, TABLES[name])
            for evaluate in (evaluate_bench_models, evaluate_peer_models):
                for result in evaluate(train, test, TABLES[name], seed):
                    rows.append((name, *result))
                    print(seed, *rows[-1], flush=True)
    results = pd.DataFrame(rows, columns=["table", "model", "error", "seconds"])
    for column, aggregation in (("error", "mean"), ("seconds", "median")):
        summary = results.pivot_table(column, "table", "model", aggregation, sort=False)
        summary.loc["geometric mean"] = gmean(summary)
        print(f"\n{column}\n{summary.round(4)}")


if __name__ == "__main__":
    main()
