"""Compare the general table recipe with scikit-learn on the same five folds: python benchmarks/tables.py DATA

DATA must contain house-prices/train.csv, tables/winequality-red.csv and tables/adult-3000.csv.
"""

import argparse
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import PredefinedSplit, cross_val_score
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import bench
from bench.storage.run_directory import get_predictions_path

TABLE_CONFIGS: list[tuple[str, dict[str, Any]]] = [
    ("house-prices/train.csv", {"target": "SalePrice", "log_target": True}),
    ("tables/winequality-red.csv", {"target": "quality", "task": "classification"}),
    ("tables/winequality-red.csv", {"target": "quality", "task": "regression"}),
    ("tables/adult-3000.csv", {"target": "target"}),
]


def evaluate_sklearn_mlp(file: Path, options: dict[str, Any], run: Any) -> float:
    """Cross-validate scikit-learn's default MLP on the folds of `run`, with scaled and one-hot encoded inputs."""
    frame = pd.read_csv(file, sep=None, engine="python")
    targets = frame.pop(options["target"])
    folds = np.full(len(frame), -1)
    for trial in run.results.trials.values():
        folds[np.load(get_predictions_path(run.folder, trial.name))["row"]] = trial.fold
    preprocessor = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(handle_unknown="ignore"),
    )
    is_classification = run.summary.metric[0] == "accuracy"
    with warnings.catch_warnings(action="ignore"):
        scores = cross_val_score(
            make_pipeline(preprocessor, (MLPClassifier if is_classification else MLPRegressor)(random_state=0)),
            frame,
            np.log(targets) if options.get("log_target") else targets,
            cv=PredefinedSplit(folds),
            scoring="accuracy" if is_classification else "neg_root_mean_squared_error",
        )
    return abs(scores.mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="directory that contains the tables")
    data_directory = parser.parse_args().data
    for name, options in TABLE_CONFIGS:
        with tempfile.TemporaryDirectory() as output_directory:
            file = data_directory / name
            start = time.perf_counter()
            run = bench.run(
                "mlp", dataset=file, folds=5, measure="accuracy", out=output_directory, quiet=True, **options
            )
            seconds = time.perf_counter() - start
            print(
                f"{name}, {run.summary.metric[0]}: mlp {run.summary.test_score.mean():.4f} in {seconds:.0f} s; "
                f"gradient boosting {run.baselines.test_score.mean():.4f}; "
                f"scikit-learn's MLP {evaluate_sklearn_mlp(file, options, run):.4f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
