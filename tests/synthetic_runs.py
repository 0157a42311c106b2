"""Synthetic runs that cover every type of record that the report must render."""

import base64
import itertools
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest import mock

import numpy as np
from hypothesis import strategies as st

from bench.analysis.frames import Run
from bench.config.modes import MODES
from bench.config.recipe import Recipe
from bench.config.specs import Phase
from bench.reporting.charts import RenderedChart
from bench.storage.data_info import Column, ColumnType, DataInfo, DatasetType
from bench.storage.records import (
    BatchLimit,
    BenchmarkResult,
    Environment,
    EpochRecord,
    LayerStats,
    ModelStats,
    PlannedTrial,
    ReplicateTiming,
    Results,
    Score,
    ScoreDetails,
    TrialResult,
)
from bench.storage.status import OK, Outcome, Status
from bench.tasks import CLASSIFICATION, REGRESSION

TEST_SAMPLE_COUNT = 400
CLASS_COUNT = 4
OUT_OF_MEMORY_STATUS = Status(Outcome.OUT_OF_MEMORY, "it asked for 80 GB")
AMP_UNSUPPORTED_STATUS = Status(Outcome.UNSUPPORTED, "this CPU has no native half precision")


@dataclass(frozen=True)
class FakeMachine:
    device: str
    hardware: str
    amp_dtype: str | None
    modes: tuple[str, ...]


CPU = FakeMachine("cpu", "A CPU (AVX2), 8 threads", None, ("fp32", "amp", "amp+compile", "compile"))
AMP_CPU = FakeMachine("cpu", "A CPU (AVX-512), 8 threads", "bfloat16", ("fp32", "amp", "amp+compile"))
GPU = FakeMachine("cuda", "A recent GPU", "bfloat16", ("fp32", "amp", "amp+compile", "amp+graph"))
OLD_GPU = replace(GPU, hardware="An older GPU", amp_dtype="float16")


@dataclass
class SyntheticRunSpec:
    """Describes the contents of a synthetic run. `seed` determines its random measurements."""

    seed: int = 0
    machine: FakeMachine = CPU
    models: tuple[str, ...] = ("mlp", "cnn")
    is_table: bool = False
    folds: int | None = None
    seed_count: int = 1  # 0 generates no trials.
    learning_rates: tuple[float, ...] = ()
    batch_sizes: tuple[int, ...] = (128,)  # An empty tuple generates no benchmarks.
    speedups: dict[str, float] = field(default_factory=dict)  # By mode name; other modes get a random speedup.
    noise: float = 0.01
    failure_rate: float = 0.0  # The fraction of records that fail.
    quality: float | None = None  # The approximate accuracy of every model, from 0 to 1. None samples one per model.

    def generate_run(self, directory="run"):
        self._rng = np.random.default_rng(self.seed)
        machine = self.machine
        environment = Environment(machine.hardware, machine.device, 8, 16, machine.amp_dtype, False, "Linux", {})
        results = Results("python -m bench run", "2027-01-01T00:00:00+00:00", environment, {})
        info = self._make_data_info()
        results.datasets[info.name] = info
        for model in self.models:
            model_stats = results.sizes[model] = self._make_model_stats(model, info)
            results.cases |= {benchmark.name: benchmark for benchmark in self._generate_benchmarks(model)}
            results.trials |= {trial.name: trial for trial in self._generate_trials(model, model_stats, info)}
        if self.is_table:
            results.trials |= {trial.name: trial for trial in self._generate_trials("gradient-boosting", None, info)}
        return Run(Path(directory), results)

    def _make_data_info(self):
        common_fields = {
            "fingerprint": "f",
            "counts": {"train": 4000, "val": 1000, "test": TEST_SAMPLE_COUNT},
            "folds": self.folds,
        }
        if self.is_table:
            columns = [Column("area", ColumnType.NUMBER, 7), Column("street", ColumnType.CATEGORY, 0)]
            return DataInfo(
                "train", DatasetType.TABLE, REGRESSION, [30], 1, target="price", columns=columns, **common_fields
            )
        classes = [f"class {index}" for index in range(CLASS_COUNT)]
        common_fields |= {"classes": classes, "builtin": True}
        return DataInfo("cifar100", DatasetType.IMAGES, CLASSIFICATION, [3, 32, 32], CLASS_COUNT, **common_fields)

    def _make_model_stats(self, model, info):
        layers = [LayerStats(str(index), "Linear", int(self._rng.integers(1000, 10**6))) for index in range(3)]
        params = sum(layer.params for layer in layers)
        counts = {"params": params, "flops": 2 * params, "train_flops": 6 * params, "trained_params": params}
        accuracy_ranges = {"cifar100": {"mlp": (0.3, 0.4), "cnn": (0.5, 0.7)}[model]} if model in ("mlp", "cnn") else {}
        return ModelStats(
            model, model, OK, input_shape=info.input_shape, layers=layers, bands=accuracy_ranges, **counts
        )

    def _sample_status(self):
        return OUT_OF_MEMORY_STATUS if self._rng.random() < self.failure_rate else OK

    def _generate_benchmarks(self, model):
        machine = self.machine
        saturation_batch_sizes = [8192] if machine.device == "cuda" and self.batch_sizes else []
        for phase, batch_size in itertools.product(Phase, [*self.batch_sizes, *saturation_batch_sizes]):
            step_seconds = batch_size**0.8 * 10 ** self._rng.uniform(-5, -3)
            for name in machine.modes:
                mode = MODES[name]
                status = AMP_UNSUPPORTED_STATUS if mode.amp and not machine.amp_dtype else self._sample_status()
                benchmark = BenchmarkResult(
                    f"{model} {phase} {name} {batch_size}", model, model, phase, name, batch_size, status
                )
                speedup = self.speedups.get(name, self._rng.choice([0.7, 1.0, 1.02, 1.1, 1.6, 3.0]))
                seconds = step_seconds / (1 if name == "fp32" else speedup) * self._rng.lognormal(0, self.noise, 5)
                latency_factor = self._rng.choice([1.0, 1.0, 2.0])
                measurements = {
                    "hardware": machine.hardware,
                    "dtype": machine.amp_dtype if mode.amp else "float32",
                    "rounds": [
                        ReplicateTiming(duration, [duration], 1, [duration * latency_factor], start_time)
                        for start_time, duration in enumerate(seconds.tolist())
                    ],
                    "compile_seconds": 12.0 if mode.compiler else None,
                    "compile_cache": "cold" if mode.compiler else None,
                    "peak_memory_bytes": 10**8,
                    "batch_limit": BatchLimit.THROUGHPUT if batch_size in saturation_batch_sizes else None,
                }
                yield replace(benchmark, **measurements) if status.ok else benchmark

    def _generate_trials(self, model, model_stats, info):
        folds = range(self.folds) if self.folds else [None]
        configurations = [{"lr": lr} for lr in self.learning_rates if model_stats] or [{}]
        base_quality = self.quality or self._rng.choice([0.02, 0.35, 0.6, 0.61, 0.99])
        for hyperparameters in configurations:
            quality = base_quality * self._rng.choice([1.0, 1.0, 0.8])
            for seed, fold in itertools.product(range(self.seed_count), folds):
                trial = PlannedTrial(
                    name=f"{model} {hyperparameters} {seed} {fold}",
                    model=model,
                    dataset=info.name,
                    metric=info.metric.name,
                    network=model if model_stats else "",
                    seed=seed,
                    fold=fold,
                    setting=hyperparameters,
                    recipe=Recipe(batch_size=500, **hyperparameters) if model_stats else None,
                )
                status = self._sample_status()
                yield self._generate_result(trial, model_stats, quality) if status.ok else trial.to_failure(status)

    def _generate_result(self, trial, model_stats, quality):
        quality = float(np.clip(quality * self._rng.lognormal(0, 10 * self.noise), 0, 1))
        score, test_details = (
            self._generate_regression_scores(quality)
            if self.is_table
            else self._generate_classification_scores(quality)
        )
        record = TrialResult(
            **vars(trial),
            hardware=self.machine.hardware,
            train_seconds=self._rng.uniform(0.5, 900),
            train_score=score,
            val_score=score,
            test_score=score,
            test=test_details,
        )
        if model_stats is None:
            return record
        params = model_stats.params - (int(self._rng.integers(1, 500)) if self.is_table else 0)
        curve = [EpochRecord(1 / epoch, 1 / epoch, score * epoch / 10, epoch) for epoch in range(1, 11)]
        return replace(record, params=params, trained_params=params // 3, curve=curve, mode="fp32")

    def _generate_classification_scores(self, quality):
        correct_mask = self._rng.random(TEST_SAMPLE_COUNT) < quality
        correct_by_class = correct_mask.reshape(CLASS_COUNT, -1).sum(1).tolist()
        per_class = TEST_SAMPLE_COUNT // CLASS_COUNT
        test_details = ScoreDetails(
            TEST_SAMPLE_COUNT,
            correct_mask.reshape(100, -1).mean(1).tolist(),
            TEST_SAMPLE_COUNT,
            dummy_scores={"accuracy": Score(0.25, [0.25] * 100)},
            hits=base64.b64encode(np.packbits(correct_mask)).decode(),
            class_samples=[per_class] * CLASS_COUNT,
            class_right=correct_by_class,
            confusions=[
                (label, label - 1, per_class - correct_count)
                for label, correct_count in enumerate(correct_by_class)
                if label and correct_count < per_class
            ],
            calibration=[(TEST_SAMPLE_COUNT, 0.5, float(correct_mask.mean()))],
        )
        return float(correct_mask.mean()), test_details

    def _generate_regression_scores(self, quality):
        targets = np.random.default_rng(0).normal(100, 20, TEST_SAMPLE_COUNT)
        errors = self._rng.normal(0, 21 - 20 * quality, TEST_SAMPLE_COUNT)
        block_mse = (errors**2).reshape(100, -1).mean(1)
        dummy_scores = {"rmse": Score(20.0, [400.0] * 100)}
        test_details = ScoreDetails(TEST_SAMPLE_COUNT, block_mse.tolist(), TEST_SAMPLE_COUNT, dummy_scores=dummy_scores)
        return float(block_mse.mean() ** 0.5), replace(
            test_details, true=targets.tolist(), predicted=(targets + errors).tolist()
        )


def skip_chart_rendering():
    """Return a context manager that renders pages with empty charts, which take most of the rendering time."""
    return mock.patch("bench.reporting.page.render_chart", return_value=RenderedChart("", [], ""))


run_specs = st.builds(
    SyntheticRunSpec,
    seed=st.integers(0, 10**6),
    machine=st.sampled_from([CPU, AMP_CPU, GPU, OLD_GPU]),
    models=st.sampled_from([("mlp", "cnn"), ("mlp",), ("mlp", "cnn", "timm:resnet18", "my_net.Net", "linear")]),
    is_table=st.booleans(),
    folds=st.sampled_from([None, None, 3]),
    seed_count=st.sampled_from([1, 0, 1, 2]),
    learning_rates=st.sampled_from([(), (), (0.001, 0.01, 0.1)]),
    batch_sizes=st.sampled_from([(128,), (1, 128), ()]),
    noise=st.sampled_from([0.005, 0.03, 0.2]),
    failure_rate=st.sampled_from([0, 0, 0.2, 1]),
)
# The runs of one report: a single run, or two merged runs.
report_runs = st.lists(run_specs, min_size=1, max_size=2).map(
    lambda specs: [spec.generate_run(name) for spec, name in zip(specs, ("first", "second"), strict=False)]
)
