"""Results of hyperparameter sweeps and searches. Every selection uses validation scores."""

import statistics
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from bench.analysis import stats
from bench.analysis.labels import CANDIDATE_KEY, GROUP_LABEL_KEY
from bench.analysis.scores import TrialGroup, compute_val_interval, select_best_groups
from bench.analysis.stats import Interval
from bench.config.specs import OverrideValue
from bench.storage.records import Results


@dataclass(eq=False)
class Sweep:
    groups: list[TrialGroup]  # All trial groups of one model, including failed ones.

    @cached_property
    def best(self) -> TrialGroup:
        return select_best_groups(self.groups)[0]

    @property
    def scored_groups(self) -> list[TrialGroup]:
        return [group for group in self.groups if group.trials]

    @cached_property
    def _pooled_seed_margin(self) -> float:
        return stats.compute_pooled_margin([_compute_seed_val_scores(group) for group in self.scored_groups])

    def compute_val_interval(self, group: TrialGroup) -> Interval:
        """Return the confidence interval for the validation score of `group`.

        Two seeds give a poor variance estimate, so the pooled variance is used if its margin is smaller.
        """
        scores = _compute_seed_val_scores(group)
        seed_margin = min(stats.compute_margin_of_error(scores), self._pooled_seed_margin / len(scores) ** 0.5)
        return stats.widen_interval(compute_val_interval(group), seed_margin).clip(
            group.metric.min_value, group.metric.max_value
        )

    @cached_property
    def top_groups(self) -> list[TrialGroup]:
        """The best group, and the groups whose validation score is within its confidence interval."""
        interval = self.compute_val_interval(self.best)
        worst_bound = interval.low if self.best.metric.higher_is_better else interval.high
        complete_groups = [group for group in self.scored_groups if group.status.ok or group is self.best]
        return [group for group in complete_groups if group.val_ranking_key >= group.sign * worst_bound]

    @cached_property
    def values_by_field(self) -> dict[str, list[OverrideValue]]:
        """The values of each field that varies in the sweep. Numeric values are sorted."""
        values_by_field = {}
        for name in dict.fromkeys(name for group in self.groups for name in group.overrides):
            values = list(dict.fromkeys(group.overrides[name] for group in self.groups if name in group.overrides))
            if len(values) > 1:
                values_by_field[name] = sort_override_values(values)
        return values_by_field

    def select_groups_varying(self, field_name: str) -> list[TrialGroup]:
        """Return the scored groups that differ from the best group only in `field_name`."""
        fixed_overrides = {field: value for field, value in self.best.overrides.items() if field != field_name}
        return [
            group
            for group in self.scored_groups
            if field_name in group.overrides and fixed_overrides.items() <= group.overrides.items()
        ]

    def compute_sensitivity(self, field_name: str) -> float:
        scores = [group.val_ranking_key for group in self.select_groups_varying(field_name)]
        return max(scores, default=0) - min(scores, default=0)


def _compute_seed_val_scores(group: TrialGroup) -> list[float]:
    return group.compute_seed_means(lambda record: record.val_score)


def sort_override_values(values: list[OverrideValue]) -> list[OverrideValue]:
    numbers = [value for value in values if isinstance(value, int | float)]
    return [*sorted(numbers), *(value for value in values if not isinstance(value, int | float))]


def find_sweeps(groups: list[TrialGroup]) -> list[Sweep]:
    groups_by_model = defaultdict(list)
    for group in groups:
        if GROUP_LABEL_KEY not in group.overrides:  # GROUP_LABEL_KEY marks a study's group or a search's best trial.
            groups_by_model[group.run, group.data.name, group.model].append(group)
    sweeps = [Sweep(model_groups) for model_groups in groups_by_model.values()]
    return [sweep for sweep in sweeps if sweep.values_by_field and sweep.scored_groups]


@dataclass(frozen=True)
class TuningSummary:
    default_group: TrialGroup
    tuned_group: TrialGroup
    importances: dict[str, float]  # Hyperparameter importances, averaged over the searches of all folds.
    candidate_count: int
    search_seconds: float  # The total training time of the search trials, per fold.

    @property
    def selected_group(self) -> TrialGroup:
        return select_best_groups([self.default_group, self.tuned_group])[0]


def summarize_tuning(results: Results, groups: list[TrialGroup], run_name: str) -> list[TuningSummary]:
    """Return a summary for each model whose search has finished."""
    summaries = []
    for model in dict.fromkeys(search.model for search in results.searches.values()):
        groups_by_is_tuned = {
            group.is_tuned: group for group in groups if (group.run, group.model) == (run_name, model)
        }
        if len(groups_by_is_tuned) < 2 or not groups_by_is_tuned[True].trials:
            continue
        searches = [search for search in results.searches.values() if search.model == model]
        search_trials = [record for record in results.search_trials.values() if record.model == model]
        importances = {
            name: statistics.fmean(search.importances.get(name, 0.0) for search in searches)
            for name in searches[0].importances
        }
        candidates = len({record.setting[CANDIDATE_KEY] for record in search_trials})
        seconds = sum(filter(None, (record.train_seconds for record in search_trials))) / len(searches)
        summaries.append(
            TuningSummary(groups_by_is_tuned[False], groups_by_is_tuned[True], importances, candidates, seconds)
        )
    return summaries
