"""Hyperparameter search (--tune) by successive halving. It is the same for each model and uses only validation data.

All candidates train for 10% of the epochs, the best 20% of them for 30% of the epochs, and the best one in full. A
shortened trial runs a complete schedule, so it is evaluated after its learning rate has decayed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from bench.analysis.labels import (
    BASE_RECIPE_KEY,
    CANDIDATE_KEY,
    GROUP_LABEL_KEY,
    TUNED_GROUP_LABEL,
    serialize_overrides,
)
from bench.config.recipe import Recipe
from bench.config.specs import Overrides, TrialSpec
from bench.progress import ProgressReporter
from bench.recipes.resolution import AUTO_SCALED_FIELDS, RecipeOptions, resolve_recipe
from bench.registry.lookup import load_model_entry
from bench.reporting.formatting import pluralize
from bench.runner.executors import Executor
from bench.runner.plan import RunPlan
from bench.runner.resuming import build_trial_requests
from bench.storage.data_info import DataInfo
from bench.storage.records import ArchitectureInfo, PlannedTrial, SearchRecord, TrialFailure, TrialOutcome
from bench.storage.results import RunStore
from bench.training.estimator import TrialRequest

# The seed of search trials. It differs from typical --seeds, so that the reported trials are free of selection bias.
_SEARCH_SEED = 2**32 - 2
# The fraction of the recipe's epochs that a candidate trains for at each rung of successive halving.
_FIRST_RUNG_FRACTION, _SECOND_RUNG_FRACTION = 0.1, 0.3
_PROMOTED_FRACTION = 0.2  # The fraction of the candidates that is promoted to the second rung.
# The number of batches in which candidates are sampled. It is fixed, so that the candidates do not depend on --jobs.
_CANDIDATE_BATCH_COUNT = 5


class _SearchState:
    """State of the search for one model on one fold. Searching per fold keeps held-out rows out of the selection."""

    def __init__(self, default_trial: TrialSpec, plan: RunPlan) -> None:
        # `search_space` is imported lazily, because it imports Optuna.
        from bench.runner.search_space import CandidateSampler, EstimatorSearchSpace, RecipeSearchSpace

        self.default_trial = default_trial
        space: RecipeSearchSpace | EstimatorSearchSpace
        if model_stats := plan.find_model_stats(default_trial):
            info = plan.data[default_trial.dataset].info
            alternative_recipes = _build_alternative_recipes(default_trial, model_stats.structure, info)
            space = RecipeSearchSpace(default_trial, alternative_recipes, info.task.has_classes)
        else:
            space = EstimatorSearchSpace(default_trial)
        self.sampler = CandidateSampler(space, plan.options.tune or 0)
        self.losses: dict[int, float] = {}  # Loss of each remaining candidate at its latest rung.

    def build_trial(self, index: int, fraction: float) -> TrialSpec:
        short_trial = self.sampler.space.shorten_trial(self.sampler.trials[index], fraction)
        labels: Overrides = {CANDIDATE_KEY: index, BASE_RECIPE_KEY: self.sampler.get_base_name(index)}
        return replace(short_trial, setting=labels | short_trial.setting, is_search=True)

    def select_best_candidates(self, count: int) -> list[int]:
        """Return the indices of the best `count` candidates, excluding the default, which is always trained in full."""
        indices = [index for index, loss in self.losses.items() if index and math.isfinite(loss)]
        return sorted(indices, key=self.losses.__getitem__)[:count]


def search_hyperparameters(
    plan: RunPlan, executor: Executor, store: RunStore, progress: ProgressReporter
) -> list[TrialSpec]:
    """Run the search for each model and fold of `plan`, and return the trials of the best candidates."""
    candidate_count = plan.options.tune or 0
    default_trials = [trial for trial in plan.trials if trial.seed == plan.options.seeds[0]]
    stored_winners = {default_trial.name: _restore_winner(default_trial, store) for default_trial in default_trials}
    pending_trials = [
        trial
        for trial in default_trials
        if store.results.trials[trial.name].is_finished and not stored_winners[trial.name]
    ]
    searches = [_SearchState(replace(default_trial, seed=_SEARCH_SEED), plan) for default_trial in pending_trials]
    promoted_count = math.ceil(_PROMOTED_FRACTION * candidate_count)
    with progress.track_stage(f"Searching {pluralize(candidate_count, 'recipe')} for each model") as update_progress:
        total_cost = len(searches) * (candidate_count * _FIRST_RUNG_FRACTION + promoted_count * _SECOND_RUNG_FRACTION)
        rung_trainer = _RungTrainer(
            plan, executor, store, lambda completed_cost, detail: update_progress(completed_cost / total_cost, detail)
        )
        for batch_index in range(_CANDIDATE_BATCH_COUNT):
            start = batch_index * candidate_count // _CANDIDATE_BATCH_COUNT
            batch_length = (batch_index + 1) * candidate_count // _CANDIDATE_BATCH_COUNT - start
            candidates = [
                (search, search.sampler.sample_candidate()) for search in searches for _ in range(batch_length)
            ]
            rung_trainer.train_candidates(candidates, _FIRST_RUNG_FRACTION)
            for search, index in candidates:
                search.sampler.report_loss(index, search.losses[index])
        promoted_candidates = [
            (search, index) for search in searches for index in search.select_best_candidates(promoted_count)
        ]
        for search in searches:
            search.losses.clear()
        rung_trainer.train_candidates(promoted_candidates, _SECOND_RUNG_FRACTION)
    winners = [trial for search in searches for trial in _finalize_search(search, plan, store)]
    winners += [
        replace(winner, seed=seed) for winner in stored_winners.values() if winner for seed in plan.options.seeds
    ]
    return winners


def _restore_winner(default_trial: TrialSpec, store: RunStore) -> TrialSpec | None:
    """Return the trial of the stored best candidate, or None if there is none.

    A repeated search would start from the current default recipe, which may have changed.
    """
    winner = replace(
        default_trial,
        setting={GROUP_LABEL_KEY: TUNED_GROUP_LABEL},
        user_fields=(*default_trial.user_fields, *AUTO_SCALED_FIELDS),
    )
    stored_record = store.results.trials.get(winner.name)
    if not (stored_record and stored_record.is_finished and stored_record.recipe):
        return None
    return replace(winner, recipe=stored_record.recipe, recipe_source=stored_record.recipe_source)


def _compute_search_loss(record: TrialOutcome, info: DataInfo) -> float:
    """Return the value to minimize: the user-selected metric if there is one, else the less noisy validation loss."""
    if isinstance(record, TrialFailure) or record.val_loss is None or record.val_score is None:
        return math.inf
    return -info.metric.sign * record.val_score if info.chosen_metric else record.val_loss


def _build_alternative_recipes(
    default_trial: TrialSpec, architecture: ArchitectureInfo, info: DataInfo
) -> dict[str, Recipe]:
    """Return the recipes that the model would get if it declared none.

    They are additional starting points for the case where small changes cannot fix the declared recipe.
    """
    entry = replace(load_model_entry(default_trial.model), recipes={}, lr=None)
    preserved_fields = {
        name: getattr(default_trial.recipe, name) for name in (*default_trial.user_fields, "epochs", "resize")
    }

    def build_fallback_recipe(name: str) -> Recipe:
        return resolve_recipe(entry, architecture, info, RecipeOptions(name), {}).recipe.apply_overrides(
            preserved_fields
        )

    base_recipes = {"structure": build_fallback_recipe("tuned")}
    if base_recipes["structure"].optimizer == "muon":  # Add an alternative for models that train poorly with Muon.
        base_recipes["general"] = build_fallback_recipe("general")
    return base_recipes


def _finalize_search(search: _SearchState, plan: RunPlan, store: RunStore) -> list[TrialSpec]:
    """Store the result of `search`, and return the trial of its best candidate for each seed."""
    default_trial = search.default_trial
    winner = next(iter(search.select_best_candidates(1)), None)
    store.results.searches[default_trial.name] = SearchRecord(
        default_trial.name, default_trial.model.name, default_trial.fold, winner, search.sampler.compute_importances()
    )
    if winner is None:
        store.results.problems.append(
            f"All --tune candidates for {default_trial.model.name} failed to train: "
            f"none of the {len(search.sampler.trials) - 1} non-default candidates ended with a finite validation loss."
        )
        return []
    trial = replace(search.sampler.trials[winner], setting={GROUP_LABEL_KEY: TUNED_GROUP_LABEL})
    return [replace(trial, seed=seed) for seed in plan.options.seeds]


@dataclass
class _RungTrainer:
    """Trains the candidates that have no result in the run directory, and stores each record on arrival."""

    plan: RunPlan
    executor: Executor
    store: RunStore
    update_progress: Callable[[float, str], None]  # Receives the completed cost, in units of full-length trials.
    completed_cost: float = 0.0
    rung_fraction: float = 0.0

    def train_candidates(self, candidates: list[tuple[_SearchState, int]], fraction: float) -> None:
        self.rung_fraction = fraction
        requests = build_trial_requests(
            self.plan, [search.build_trial(index, fraction) for search, index in candidates], self.store
        )
        pending = [request for request in requests if not self._is_stored(request.record)]
        self.completed_cost += fraction * (len(requests) - len(pending))
        if pending:
            self.executor.run_trials(pending, self)
        for (search, index), request in zip(candidates, requests, strict=True):
            record = self.store.results.search_trials[request.record.name]
            search.losses[index] = _compute_search_loss(record, self.plan.data[record.dataset].info)

    def _is_stored(self, planned_record: PlannedTrial) -> bool:
        """Return whether `planned_record` has a stored result.

        Failures are included, because a retry could change the best candidate of a finished search.
        """
        stored_record = self.store.results.search_trials.get(planned_record.name)
        return stored_record is not None and stored_record.digest == planned_record.digest

    def report_progress(self, request: TrialRequest, progress: float) -> None:
        self.update_progress(
            self.completed_cost + progress * self.rung_fraction,
            f"{request.record.model}, {serialize_overrides(request.trial.setting)}",
        )

    def report_result(self, record: TrialOutcome) -> None:
        self.store.add_search_trial(record)
        self.completed_cost += self.rung_fraction
