"""Resuming: merging a plan with the results, recipes and file names that its run directory already has."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from bench.config.recipe import RECIPE_FIELDS, Recipe
from bench.config.specs import ModelInstanceSpec, TrialSpec, compute_digest, is_image_shape, to_file_name
from bench.device import collect_environment
from bench.errors import BadInputError, format_truncated_list
from bench.recipes.resolution import AUTO_SCALED_FIELDS
from bench.registry.lookup import is_user_model
from bench.runner.plan import RunPlan
from bench.storage.checkpoints import is_valid_checkpoint
from bench.storage.data_info import DataInfo
from bench.storage.migrations import get_recipe_digest_fields
from bench.storage.records import ModelStats, PlannedTrial, Results, TrialRecord
from bench.storage.results import RunStore, read_results
from bench.storage.run_directory import RESULTS_FILE, get_checkpoint_path
from bench.storage.status import OK, Outcome, Status
from bench.training.estimator import TrialRequest
from bench.training.predictor import detect_stored_model_change
from bench.workers.model_worker import ModelWorker
from bench.workers.worker import WorkerError

_MAX_LISTED_FIELDS = 4


def open_store(plan: RunPlan, run_directory: Path) -> RunStore:
    """Load or create the results of `run_directory`, and add the plan's command, datasets and model stats.

    This function does not write to disk.
    """
    if (run_directory / RESULTS_FILE).exists():
        results = read_results(run_directory)
    else:
        created = datetime.now(UTC).isoformat(timespec="seconds")
        results = Results(plan.command, created, collect_environment(plan.device, plan.threads), dict(plan.identity))
    store = RunStore(run_directory, results)
    _require_same_identity(plan, store)
    _merge_datasets(plan, store)
    _merge_model_stats(plan, store)
    if plan.command not in results.command.splitlines():
        results.command += f"\n{plan.command}"
    return store


def build_trial_requests(plan: RunPlan, trials: Sequence[TrialSpec], store: RunStore) -> list[TrialRequest]:
    """Return one request for each of `trials`, including the finished ones."""
    requests = [_build_trial_request(plan, trial, store) for trial in trials]
    for request in requests:
        stored_record = store.results.trials.get(request.record.name)
        if (
            stored_record
            and stored_record.is_finished
            and request.status.ok
            and not _matches_request(stored_record, request)
        ):
            raise _make_conflict_error(store, _describe_trial_conflict(stored_record, request))
    return requests


def compute_trial_digest(plan: RunPlan, trial: TrialSpec, store: RunStore) -> str:
    return _build_trial_request(plan, trial, store).record.digest


def matches_user_overrides(stored_record: TrialRecord, trial: TrialSpec) -> bool:
    """Return whether the recipe of `stored_record` has the values that the user set for `trial`.

    The digest cannot detect a mismatch: an earlier release adapted user values to the data, with the same digest.
    """
    return not stored_record.recipe or all(
        getattr(stored_record.recipe, name) == getattr(trial.recipe, name) for name in trial.user_fields
    )


def _matches_request(stored_record: TrialRecord, request: TrialRequest) -> bool:
    trial = request.trial
    is_stored_recipe = stored_record.network == request.record.network and stored_record.recipe == trial.recipe
    return matches_user_overrides(stored_record, trial) and (
        is_stored_recipe or stored_record.digest == request.record.digest
    )


def _describe_trial_conflict(stored_record: TrialRecord, request: TrialRequest) -> str:
    """Describe the recipe fields, or else the digests, in which `stored_record` differs from `request`."""
    stored_recipe, recipe = stored_record.recipe, request.trial.recipe
    differences = [
        f"{name}: stored {getattr(stored_recipe, name)}, requested {getattr(recipe, name)}"
        for name in RECIPE_FIELDS
        if stored_recipe and getattr(stored_recipe, name) != getattr(recipe, name)
    ]
    details = (
        format_truncated_list(differences, _MAX_LISTED_FIELDS)
        or f"trial digest: stored {stored_record.digest}, requested {request.record.digest}"
    )
    return f"{stored_record.name} was trained with another recipe or other weights ({details})"


def _make_conflict_error(store: RunStore, reason: str) -> BadInputError:
    return BadInputError(
        f"--out {store.directory} contains a different run: {reason}. It was not modified; pass another --out."
    )


def _require_same_identity(plan: RunPlan, store: RunStore) -> None:
    stored_identity = store.results.identity
    for name in sorted(plan.identity.keys() | stored_identity.keys()):
        # Digests compare the JSON form, in which a tuple equals a list.
        if compute_digest(plan.identity.get(name)) != compute_digest(stored_identity.get(name)):
            raise _make_conflict_error(
                store, f"{name} differs (stored {stored_identity.get(name)}, requested {plan.identity.get(name)})"
            )


def _describe_test_split(info: DataInfo) -> str:
    """Format the fields of `info.test_split_key` other than the fingerprint."""
    return (
        f"folds={info.folds}, test samples={info.counts.get('test')}, "
        f"duplicate test samples={info.test_copies}, metric={info.metric.name}"
    )


def _merge_datasets(plan: RunPlan, store: RunStore) -> None:
    for name, data in plan.data.items():
        info = data.info
        stored_info = store.results.datasets.setdefault(name, info)
        if not info.fingerprint:  # The dataset is currently unavailable.
            continue
        if stored_info.fingerprint not in (None, info.fingerprint):
            raise _make_conflict_error(
                store,
                f"the content of {name} has changed, or its parsing or split options have "
                f"(expected fingerprint {stored_info.fingerprint}; got {info.fingerprint})",
            )
        if stored_info.fingerprint and stored_info.test_split_key != info.test_split_key:
            raise _make_conflict_error(
                store,
                f"{name} has a different split (expected {_describe_test_split(stored_info)}; "
                f"got {_describe_test_split(info)})",
            )
        store.results.datasets[name] = info


def _merge_model_stats(plan: RunPlan, store: RunStore) -> None:
    results = store.results
    measured_ids = {trial.network for trial in results.trials.values() if trial.is_finished}
    measured_ids |= {benchmark.network for benchmark in results.cases.values() if benchmark.status.ok}
    measured_ids |= {profile.network for profile in results.profiles.values() if profile.status.ok}
    with ModelWorker(plan.options.timeout) as worker:
        for model_id, current_stats in plan.model_stats.items():
            stored_stats = results.sizes.setdefault(model_id, current_stats)
            if stored_stats is current_stats or not current_stats.status.ok:
                continue
            change = _find_model_change(plan.model_instances[model_id], current_stats, stored_stats, store, worker)
            if change and model_id in measured_ids:
                raise _make_conflict_error(store, f"the code of {current_stats.model} has changed ({change})")
            if change:  # A new `code` digest invalidates the saved state of unfinished trials.
                results.sizes[model_id] = replace(
                    current_stats, code=compute_digest(current_stats.code, stored_stats.code)
                )
                continue
            is_edited = is_user_model(plan.model_instances[model_id].model) and not stored_stats.matches_source(
                current_stats.code, current_stats.syntax
            )
            is_timing_current = not is_edited or _discard_timings(plan, model_id, results)
            # Keep the stored `code`, because the trial digests depend on it.
            results.sizes[model_id] = replace(
                current_stats,
                code=stored_stats.code,
                syntax=(current_stats if is_timing_current else stored_stats).syntax,
            )


def _find_model_change(
    model_instance: ModelInstanceSpec,
    current_stats: ModelStats,
    stored_stats: ModelStats,
    store: RunStore,
    worker: ModelWorker,
) -> str | None:
    if not (stored_stats.fingerprints or stored_stats.matches_source(current_stats.code, current_stats.syntax)):
        return f"the run records only its source digest; expected {stored_stats.code}, got {current_stats.code}"
    trials = [
        trial for trial in store.results.trials.values() if trial.network == stored_stats.name and trial.status.ok
    ]
    checkpoint = next(
        filter(is_valid_checkpoint, (get_checkpoint_path(store.directory.absolute(), trial.name) for trial in trials)),
        None,
    )
    try:
        return worker.call(detect_stored_model_change, (model_instance, stored_stats, checkpoint), model_instance.model)
    except WorkerError as error:
        return f"comparison with the stored model: {error.status}"


def _discard_timings(plan: RunPlan, model_id: str, results: Results) -> bool:
    """Discard the stored timings of `model_id` if `plan` times it again, and return whether it does.

    Edited code may compute the same outputs at a different speed.
    """
    is_timed = any(
        benchmark.model_instance.id == model_id for benchmark in [*plan.benchmarks, *plan.profile_benchmarks]
    )
    if is_timed:
        results.cases = {name: benchmark for name, benchmark in results.cases.items() if benchmark.network != model_id}
        results.profiles = {name: profile for name, profile in results.profiles.items() if profile.network != model_id}
    return is_timed


def _build_trial_request(plan: RunPlan, trial: TrialSpec, store: RunStore) -> TrialRequest:
    info, dataset = plan.data[trial.dataset].info, plan.data[trial.dataset].dataset
    if model_stats := plan.find_model_stats(trial):
        model_stats = replace(model_stats, code=store.results.sizes[model_stats.name].code)
        recipe, arguments = trial.recipe, {}
    else:
        model_stats = ModelStats("", trial.model.name, OK)
        recipe, arguments = None, trial.model.arguments
    identity = get_recipe_digest_fields(recipe) if recipe else arguments
    record = PlannedTrial(
        name=trial.name,
        model=trial.model.name,
        dataset=info.name,
        metric=info.metric.name,
        digest=compute_digest(
            info.fingerprint, info.folds, model_stats.name, model_stats.code, identity, trial.seed, trial.fold
        ),
        network=model_stats.name,
        seed=trial.seed,
        fold=trial.fold,
        setting=trial.setting,
        recipe=recipe,
        recipe_source=trial.recipe_source,
        params=model_stats.params,
        arguments=arguments,
    )
    return TrialRequest(
        trial=trial,
        record=record,
        dataset_directory=dataset.directory if dataset else Path(),
        folds=info.folds,
        train_flops=model_stats.train_flops or 0,
        syntax_digest=model_stats.syntax,
        run_directory=store.directory.absolute(),
        metric=info.chosen_metric,
        exposure=dataset.exposure if dataset else None,
        fingerprints=tuple(model_stats.fingerprints),
        status=_get_trial_status(trial, model_stats, plan),
    )


def _get_trial_status(trial: TrialSpec, model_stats: ModelStats, plan: RunPlan) -> Status:
    """Return OK if `trial` can be trained, and otherwise a status with the reason."""
    if trial.dataset not in plan.datasets:
        return Status(Outcome.NOT_MEASURED, f"the dataset is unavailable: {trial.dataset}")
    if model_stats.unsavable:
        return Status(Outcome.FAILED, model_stats.unsavable)
    sample_count = (
        len(plan.datasets[trial.dataset].get_split(trial.fold).train) if "batch_size" in trial.user_fields else math.inf
    )
    if trial.recipe.batch_size > sample_count:
        return Status(
            Outcome.UNSUPPORTED, f"batch_size={trial.recipe.batch_size} exceeds the {sample_count} training samples"
        )
    shape = plan.data[trial.dataset].info.input_shape
    if "shift" in trial.user_fields and is_image_shape(shape) and trial.recipe.shift >= min(shape[1:]):
        return Status(
            Outcome.UNSUPPORTED, f"shift={trial.recipe.shift} must be less than the image size {min(shape[1:])}"
        )
    return model_stats.status


def restore_stored_recipes(plan: RunPlan, store: RunStore, log: Callable[[str], None]) -> list[TrialSpec]:
    """Return the trials of `plan`, with the stored recipe wherever the default has changed since the run started.

    The options and the model code are already validated against the run directory, so only a recipe can differ.
    """
    planned_trials = _assign_file_stems(plan.trials, store.results)
    outdated_records: dict[object, dict[int | None, TrialRecord]] = {}
    for trial in planned_trials:
        stored_record = store.results.trials.get(trial.name)
        if stored_record and stored_record.is_finished and _has_default_changed(stored_record, trial, plan, store):
            outdated_records.setdefault(_get_result_row_key(trial), {})[trial.fold] = stored_record
    trials = []
    messages = []
    for trial in planned_trials:
        records_by_fold = outdated_records.get(_get_result_row_key(trial))
        if records_by_fold is None:
            trials.append(trial)
        elif recipe := records_by_fold.get(trial.fold, next(iter(records_by_fold.values()))).recipe:
            trials.append(replace(trial, recipe=recipe, user_fields=(*trial.user_fields, *AUTO_SCALED_FIELDS)))
            messages.append(_format_resume_message(trial, recipe))
        else:
            messages.append(
                f"{trial.model.name} was trained by an earlier release. Keeping its results and skipping new trials"
            )
    for message in dict.fromkeys(messages):
        log(message)
    return trials


def _format_resume_message(trial: TrialSpec, stored_recipe: Recipe) -> str:
    fields = [name for name in RECIPE_FIELDS if getattr(stored_recipe, name) != getattr(trial.recipe, name)]
    fields = [name for name in fields if name not in AUTO_SCALED_FIELDS] or fields
    values = format_truncated_list([f"{name}={getattr(stored_recipe, name)}" for name in fields], _MAX_LISTED_FIELDS)
    return (
        f"{trial.model.name} resumes with its stored recipe{f' ({values})' if values else ''}; "
        "pass another --out for its current recipe"
    )


def _assign_file_stems(trials: Sequence[TrialSpec], results: Results) -> list[TrialSpec]:
    """Return `trials` with a unique `file_stem` per model.

    Names such as `net (1)` and `net [1]`, or `Net` and `net`, map to the same file name. The later one gets a digest
    suffix.
    """

    def add_digest(model: str) -> str:
        return f"{model}-{compute_digest(model)[:6]}"

    stems: dict[str, str] = {}
    for record in results.trials.values():
        has_digest = record.name.startswith(f"{to_file_name(add_digest(record.model))}-seed")
        stems[record.model] = add_digest(record.model) if has_digest else record.model
    for model in dict.fromkeys(trial.model.name for trial in trials):
        used_stems = {to_file_name(stem).casefold() for stem in stems.values()}
        stems.setdefault(model, add_digest(model) if to_file_name(model).casefold() in used_stems else model)
    return [replace(trial, file_stem=stems[trial.model.name]) for trial in trials]


def _get_result_row_key(trial: TrialSpec) -> tuple[str, str]:
    return trial.dataset, replace(trial, seed=0, fold=None).name


def _has_default_changed(stored_record: TrialRecord, trial: TrialSpec, plan: RunPlan, store: RunStore) -> bool:
    model_stats = plan.find_model_stats(trial)
    if model_stats is None:
        return not stored_record.arguments  # Without stored arguments, the same trial cannot be repeated.
    is_same_model = stored_record.network == model_stats.name and model_stats.status.ok
    if not is_same_model or trial.dataset not in plan.datasets:
        return False
    return matches_user_overrides(stored_record, trial) and stored_record.digest != compute_trial_digest(
        plan, trial, store
    )
