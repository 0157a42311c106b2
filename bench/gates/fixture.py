"""The `gate` pytest fixture, which compares callables, models or jobs."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import cloudpickle
import pytest
import torch

from bench.analysis.stats import Interval
from bench.analysis.throughput import compute_paired_speedup
from bench.config.modes import FP32
from bench.config.options import ModelReference
from bench.config.parsing import parse_options
from bench.config.specs import DEFAULT_TIMING_BATCH_SIZE, Checkout, Phase
from bench.device import resolve_device, use_worker_settings
from bench.errors import BadInputError
from bench.gates.changes import SPEED, Change, Verdict, classify_speedup, make_speed_change
from bench.gates.check import RegressionThreshold, compare_versions
from bench.gates.git import Repository
from bench.gates.versions import inspect_versions, resolve_variant_in_checkout
from bench.registry.lookup import resolve_model_spec
from bench.runner.datasets import load_run_data
from bench.runner.plan import ModelVariant, RunSettings, VariantPlan
from bench.timing.engine import TargetEntry, TimingEngine, WorkerConfig
from bench.timing.sampling import TimingSeries, sample_replicates
from bench.timing.targets import JobTarget, TimedCallable
from bench.timing.timer import ReplicateResult, TargetGroup, compute_group_budgets, make_timer, run_interleaved_blocks

_VERSION_NAMES = ("base", "new")

_DEFAULT_BUDGET_SECONDS = 40  # The default `budget`: the total sampling time for both versions.
_MIN_BUDGET_SECONDS = 0.01  # The minimum sampling time per version, so that each is timed even with budget=0.


def compare_callables(
    old: TimedCallable,
    new: TimedCallable,
    device: torch.device,
    regression_threshold: RegressionThreshold,
    budget_seconds: float,
) -> Change:
    """Compare the speed of `old` and `new`. They cannot be sent to a worker, so all replicates run in this process."""
    sampling_budget = regression_threshold.make_sampling_budget(budget_seconds)
    timers = {
        version_name: make_timer(call, device) for version_name, call in zip(_VERSION_NAMES, (old, new), strict=True)
    }
    for timer in timers.values():
        timer.time_calls(1)
    call_seconds = {version_name: timer.warm_up() for version_name, timer in timers.items()}

    def run_replicate(groups: Sequence[TargetGroup]) -> dict[str, ReplicateResult]:
        return run_interleaved_blocks(
            compute_group_budgets(groups, call_seconds, sampling_budget.replicate_seconds),
            call_seconds,
            lambda version_name, warmup: timers[version_name].time_block(warmup),
        )

    series = {version_name: TimingSeries() for version_name in _VERSION_NAMES}
    sample_replicates(
        [_VERSION_NAMES],
        series,
        run_replicate,
        sampling_budget,
        partial(_select_inconclusive_groups, series, regression_threshold),
    )
    return _compare_series("the call", series, regression_threshold)


def compare_jobs(
    old: JobTarget,
    new: JobTarget,
    worker_config: WorkerConfig,
    regression_threshold: RegressionThreshold,
    budget_seconds: float,
) -> Change:
    entries = {
        version_name: TargetEntry(job, job.factory_name, "job", version_name)
        for version_name, job in zip(_VERSION_NAMES, (old, new), strict=True)
    }
    engine = TimingEngine(entries, worker_config)
    engine.measure_groups(
        [_VERSION_NAMES],
        regression_threshold.make_sampling_budget(budget_seconds),
        partial(_select_inconclusive_groups, engine.series, regression_threshold),
    )
    return _compare_series(new.factory_name, engine.series, regression_threshold)


def _select_inconclusive_groups(
    series: Mapping[str, TimingSeries], regression_threshold: RegressionThreshold, groups: list[TargetGroup]
) -> list[TargetGroup]:
    return groups if _compare_series("", series, regression_threshold).verdict is Verdict.INCONCLUSIVE else []


def _compare_series(name: str, series: Mapping[str, TimingSeries], regression_threshold: RegressionThreshold) -> Change:
    old, new = (series[version_name] for version_name in _VERSION_NAMES)
    if not new.status.ok:
        return Change(name, SPEED, Verdict.BROKEN, str(new.status))
    if not old.status.ok:
        return Change(name, SPEED, Verdict.NOT_JUDGED, f"the base: {old.status}")
    if (speedup := compute_paired_speedup(new.replicates, old.replicates, new.confidence)) is None:
        return Change(name, SPEED, Verdict.NOT_JUDGED, "the two versions do not fit in memory together")
    return make_speed_change(
        name,
        speedup,
        classify_speedup(speedup, regression_threshold.threshold, regression_threshold.limit),
        old.replicates,
        new.replicates,
    )


class Gate:
    """The `gate` pytest fixture, which fails a test on a performance regression.

    Installing the package registers the fixture and two pytest options. `--gate-base COMMIT` overrides every `base`
    argument. `--gate-strict` fails an inconclusive gate, which otherwise passes with a warning.

    Attributes:
        benchmark: The fixture of pytest-benchmark, which receives the timings and the verdict.
        request: The pytest request of the test.
    """

    def __init__(self, benchmark: Any, request: pytest.FixtureRequest) -> None:
        self.benchmark = benchmark
        self.request = request

    def __call__(
        self,
        call: TimedCallable,
        against: TimedCallable,
        *,
        limit: float = 1.0,
        threshold: float = 0.05,
        device: str = "auto",
        budget: float = _DEFAULT_BUDGET_SECONDS,
    ) -> Interval:
        """Compare the speed of two callables in the pytest process, as in `gate(call, against=reference)`.

        Args:
            call: The callable to test. It takes no arguments.
            against: The reference callable.
            limit: The expected time ratio. The gate fails if the entire interval is above `limit * (1 + threshold)`.
            threshold: The tolerated slowdown beyond `limit`, as a fraction.
            device: The device on which to time: "auto", "cpu", "cuda[:N]" or "mps".
            budget: The maximum sampling time for both versions together, in seconds.

        Returns:
            The time ratio `call` / `against`, as a named tuple `(value, low, high)` with its 95% interval.

        Raises:
            pytest.fail.Exception: If there is a regression, or nothing could be compared.
        """
        with self._report_setup_errors(), use_worker_settings(resolved_device := resolve_device(device)):
            change = compare_callables(
                against, call, resolved_device, RegressionThreshold(threshold, limit), _split_budget(budget)
            )
        return self._report_verdict([change])

    def model(
        self,
        model: ModelReference,
        against: ModelReference | None = None,
        *,
        base: str | None = None,
        input_shape: tuple[int, ...] = (3, 32, 32),
        example_inputs: object = None,
        outputs: int = 100,
        phase: str = Phase.TRAIN,
        mode: str = FP32.name,
        batch_size: int = DEFAULT_TIMING_BATCH_SIZE,
        limit: float = 1.0,
        threshold: float = 0.05,
        device: str = "auto",
        budget: float = _DEFAULT_BUDGET_SECONDS,
    ) -> Interval:
        """Compare a model's training step or inference with another model, or with itself at a commit.

        A comparison with a commit also fails on an increase in peak memory, parameters, FLOPs or graph breaks.

        Args:
            model: The model to test: a function, a class or FILE.py:NAME.
            against: The reference model, which may be any model that `bench.run` accepts. By default `model` at `base`.
            base: The commit to compare with, if `against` is None.
            input_shape: The shape of one sample, without the batch dimension.
            example_inputs: An example batch (a tensor, a tuple or a dict) to use instead of `input_shape`.
            outputs: The number of model outputs.
            phase: The phase to time: "train" or "inference".
            mode: The execution mode to time, as in `--modes`.
            batch_size: The batch size to time.
            limit: The expected time ratio. The gate fails if the entire interval is above `limit * (1 + threshold)`.
            threshold: The tolerated slowdown beyond `limit`, as a fraction.
            device: The device on which to time: "auto", "cpu", "cuda[:N]" or "mps".
            budget: The maximum sampling time for both versions together, in seconds.

        Returns:
            The time ratio `model` / reference, as a named tuple `(value, low, high)` with its 95% interval.

        Raises:
            pytest.fail.Exception: If there is a regression, or nothing could be compared.
        """
        with self._report_setup_errors():
            measure = "size,speed" if against is None else "speed"
            input_options: dict[str, Any] = (
                {"input_shape": input_shape} if example_inputs is None else {"example_inputs": example_inputs}
            )
            benchmark_options: dict[str, Any] = {
                "phases": phase,
                "modes": mode,
                "batch_sizes": batch_size,
                "outputs": outputs,
            }
            options = parse_options(
                measure=measure, **input_options, **benchmark_options, **_make_timing_options(device, budget)
            )
            plan = VariantPlan(**vars(RunSettings.from_options(options)), data=load_run_data(options, print))
            new = self._make_variant(model, load_from_base=against is None)
            old = (
                resolve_variant_in_checkout(self._create_base_checkout(base), new)
                if against is None
                else self._make_variant(against, load_from_base=False)
            )
            old_version, new_version = inspect_versions(plan, [old, new])
            changes = compare_versions(
                plan, [(old_version, new_version)], RegressionThreshold(threshold, limit), lambda *_: None
            )
        # A different model is expected to differ in size, so only speed is gated.
        return self._report_verdict([change for change in changes if against is None or change.measure == SPEED])

    def job(
        self,
        make: Callable[..., TimedCallable],
        *arguments: object,
        base: str | None = None,
        limit: float = 1.0,
        threshold: float = 0.05,
        device: str = "auto",
        budget: float = _DEFAULT_BUDGET_SECONDS,
    ) -> Interval:
        """Compare the speed of any code with the same code at a commit.

        Args:
            make: A top-level function that imports the code and returns the callable to time.
            *arguments: The arguments of `make`.
            base: The commit to compare with.
            limit: The expected time ratio. The gate fails if the entire interval is above `limit * (1 + threshold)`.
            threshold: The tolerated slowdown beyond `limit`, as a fraction.
            device: The device on which to time: "auto", "cpu", "cuda[:N]" or "mps".
            budget: The maximum sampling time for both versions together, in seconds.

        Returns:
            The time ratio working tree / `base`, as a named tuple `(value, low, high)` with its 95% interval.

        Raises:
            pytest.fail.Exception: If there is a regression, or nothing could be compared.
        """
        with self._report_setup_errors():
            if not (inspect.isfunction(make) and make.__qualname__.isidentifier()):
                raise BadInputError(f"`make` must be a function defined at the top level of its file; got {make!r}.")
            checkouts = (self._create_base_checkout(base), Repository(self.request.path.parent).working_tree)
            old, new = (
                JobTarget(Path(inspect.getfile(make)), make.__name__, arguments, checkout) for checkout in checkouts
            )
            settings = RunSettings.from_options(parse_options(**_make_timing_options(device, budget)))
            change = compare_jobs(
                old, new, settings.worker_config, RegressionThreshold(threshold, limit), settings.options.time_budget
            )
        return self._report_verdict([change])

    def _make_variant(self, model: ModelReference, load_from_base: bool) -> ModelVariant:
        module = self.request.module
        is_importable = self.request.config.getoption("importmode") != "importlib"
        if is_importable or inspect.getmodule(model) is not module or isinstance(model, str):
            return ModelVariant(resolve_model_spec(model))
        # With --import-mode=importlib, a worker cannot import the test module by name.
        if load_from_base:
            return self._make_variant(f"{self.request.path}:{model.__name__}", load_from_base)
        cloudpickle.register_pickle_by_value(module)
        return ModelVariant(resolve_model_spec(model))

    def _create_base_checkout(self, base: str | None) -> Checkout:
        revision = self.request.config.getoption("gate_base") or base
        if not revision:
            raise BadInputError(
                f"a baseline model or commit is required; got base={base!r} and no --gate-base. "
                "Pass against=MODEL, base=COMMIT or --gate-base COMMIT."
            )
        checkout_directory = self.request.getfixturevalue("tmp_path_factory").mktemp("base")
        return Repository(self.request.path.parent).create_checkout(revision, checkout_directory)

    @contextmanager
    def _report_setup_errors(self) -> Iterator[None]:
        """Fail the test, with the reason, if benchmarks are disabled or the context raises BadInputError."""
        if self.benchmark.disabled:
            _raise_no_comparison("benchmarks are disabled (--benchmark-disable, or xdist). Run the gates on their own.")
        try:
            yield
        except BadInputError as error:
            _raise_no_comparison(str(error))

    def _report_verdict(self, changes: list[Change]) -> Interval:
        speed = changes[0]
        if speed.interval is None:
            _raise_no_comparison(speed.text)
        verdict = _summarize_verdicts(changes)
        self._record_samples(speed.step_seconds)
        self.benchmark.extra_info |= {"verdict": verdict, "speedup": list(speed.interval)}
        self.benchmark.extra_info["changes"] = list(map(str, changes))
        text = "\n  ".join([verdict, *map(str, changes)])
        self.request.node.user_properties.append(("gate", text))
        is_inconclusive = speed.verdict is Verdict.INCONCLUSIVE
        regressed = any(change.verdict.is_regression for change in changes)
        if regressed or (is_inconclusive and self.request.config.getoption("gate_strict")):
            pytest.fail(text, pytrace=False)
        if is_inconclusive:
            warnings.warn(f"The gate is inconclusive because the timings were too noisy. {speed}", stacklevel=3)
        return speed.interval.invert()

    def _record_samples(self, step_seconds: tuple[float, ...]) -> None:
        """Pass the compared samples to pytest-benchmark, which stores only one timing per test."""
        if not self.benchmark.stats:
            # pytest-benchmark has no public API for adding samples from another process.
            self.benchmark._mode = "gate"
            benchmark_stats = self.benchmark._make_stats(1)
            for seconds in step_seconds:
                benchmark_stats.update(seconds)


def _split_budget(budget: float) -> float:
    return max(budget / 2, _MIN_BUDGET_SECONDS)


def _make_timing_options(device: str, budget: float) -> dict[str, Any]:
    return {"device": device, "time_budget": _split_budget(budget)}


def _summarize_verdicts(changes: list[Change]) -> str:
    speed, *other_changes = changes
    if speed.verdict is Verdict.SLOWER:
        return "too slow"
    if any(change.verdict.is_regression for change in other_changes):
        return "regressed"
    return "passed" if speed.verdict.is_conclusive else "inconclusive"


def _raise_no_comparison(reason: str) -> NoReturn:
    raise pytest.fail.Exception(f"The gate compared nothing: {reason}", pytrace=False) from None
