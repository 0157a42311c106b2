"""Measure how often confidence intervals on grouped data cover the score on unseen groups.

python benchmarks/grouped_intervals.py [REPETITIONS]

Each repetition trains on synthetic patients with the default split, and then predicts 2,000 unseen patients.
"""

import argparse
import tempfile
from collections.abc import Callable

import numpy as np
import pandas as pd

import bench
from bench.analysis.scores import group_trials

HELD_OUT_PATIENT_COUNT = 2000
TableGenerator = Callable[[np.random.Generator, int], pd.DataFrame]


def generate_visits(rng: np.random.Generator, visit_counts: np.ndarray, patient_variance: float) -> pd.DataFrame:
    """Generate one row per visit.

    A per-patient random effect explains the fraction `patient_variance` of the target's variance, and the features
    explain most of the remainder.
    """
    patient_indices = np.repeat(np.arange(len(visit_counts)), visit_counts)
    table = pd.DataFrame(rng.normal(size=(len(patient_indices), 3)), columns=list("abc"))
    table = table.assign(patient_id=patient_indices + 1, age=rng.integers(30, 80, len(visit_counts))[patient_indices])
    visit_effect = 0.95 * table.a + 0.3 * rng.normal(size=len(patient_indices))
    return table.assign(
        y=patient_variance**0.5 * rng.normal(size=len(visit_counts))[patient_indices]
        + (1 - patient_variance) ** 0.5 * visit_effect
    )


def generate_equal_groups(rng: np.random.Generator, patient_count: int) -> pd.DataFrame:
    return generate_visits(rng, np.full(patient_count, 50), patient_variance=0.99)


def generate_unequal_groups(rng: np.random.Generator, patient_count: int) -> pd.DataFrame:
    return generate_visits(rng, rng.geometric(1 / 30, patient_count), patient_variance=0.2)


def generate_classification_groups(rng: np.random.Generator, patient_count: int) -> pd.DataFrame:
    table = generate_visits(rng, np.full(patient_count, 50), patient_variance=0.5)
    return table.assign(y=np.where(table.y > 0, "ill", "well"))


def is_score_covered(generate_table: TableGenerator, seed: int) -> bool:
    rng = np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as output_directory:
        run = bench.run(
            "mlp-256", dataset=generate_table(rng, 40), target="y", measure="accuracy", out=output_directory, quiet=True
        )
        unseen_table = generate_table(rng, HELD_OUT_PATIENT_COUNT)
        predicted = run.model().predict(unseen_table).y
    group = group_trials(run.results)[0]
    score = (
        (predicted == unseen_table.y).mean()
        if group.data.classes
        else ((predicted - unseen_table.y) ** 2).mean() ** 0.5
    )
    return not group.score.excludes(score)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("repetitions", type=int, nargs="?", default=40, help="number of datasets per generator")
    repetition_count = parser.parse_args().repetitions
    generators = {
        "equal": generate_equal_groups,
        "unequal": generate_unequal_groups,
        "classes": generate_classification_groups,
    }
    for name, generator in generators.items():
        covered_count = sum(is_score_covered(generator, seed) for seed in range(repetition_count))
        print(f"{name}: {covered_count} of {repetition_count}", flush=True)


if __name__ == "__main__":
    main()
