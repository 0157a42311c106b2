"""Choosing a table's split: the user's, or the strictest that group or time dependence between rows requires.

Detection uses the names and structure of the columns, never a model's metric value.
"""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from bench.config.specs import SplitRule, SplitStrategy
from bench.data import names
from bench.data.splits import compute_collision_probability
from bench.data.tabular.cells import RawColumn, TableReader
from bench.data.tabular.parsers import is_categorical
from bench.data.tabular.schema import build_column_schema
from bench.data.tabular.values import parse_feature_values
from bench.errors import BadInputError, format_truncated_list
from bench.storage.data_info import ColumnType, ParsingConventions

_MIN_SUBJECTS = 5
_MIN_UNIQUE_IDS = 10
_MIN_UNNAMED_GROUPS = 20
_MIN_ROW_PAIRS = 10
_MAX_ROW_PAIRS = 2000
_MAX_SEARCH_COLUMNS = 200  # Maximum column count at which columns without an id name are tested as group ids.
# Minimum fraction of within-group row pairs with equal values for a column to count as constant within each group.
# The threshold is below 1 to tolerate typos.
_MIN_GROUP_AGREEMENT = 0.95
# Maximum fraction of all row pairs with equal values in a column. Above it, the column is nearly constant in the whole
# table, and is no evidence of groups.
_MAX_OVERALL_AGREEMENT = 0.8
_MIN_UNIQUE_TIMES = 20
# Minimum number of unique values for a numeric column, other than a year, to count as a time step. The threshold
# excludes cyclic columns: minutes (60 values), weeks of the year (53) and days of the month (31).
_MIN_TIME_STEPS = 61
# Minimum fraction of the intervals between unique times that must match the median interval (0.8 for business days),
# and of the unique times whose row count must equal the median row count.
_MIN_REGULAR_FRACTION = 0.75
_LIFETIME_DAYS = 30 * 365


@dataclass(frozen=True)
class SplitCandidate:
    rule: SplitRule  # `rule.reason` describes the evidence.
    is_conclusive: bool
    priority: int = 0  # The conclusive candidate with the highest priority is selected.

    @property
    def caveat(self) -> str:
        population = "new groups" if self.rule.kind is SplitStrategy.GROUP else "future data"
        return (
            f"The scores may not generalize to {population}: {self.rule.reason}. To test that, add --split {self.rule}."
        )


def find_split_candidates(
    frame: pd.DataFrame, date_columns: set[str], sample_indices: np.ndarray, target: str
) -> list[SplitCandidate]:
    """Return the group and time splits that the columns indicate, strongest evidence first.

    `frame` has numeric and categorical columns, and `sample_indices` selects a sample of its unique rows.
    """
    sampled_columns = {name: _to_float_array(values.iloc[sample_indices]) for name, values in frame.items()}
    candidates = []
    for name, values in frame.items():
        if name == target:
            continue
        if name in date_columns:
            candidates.append(_detect_date_split(name, values.to_numpy()))
        elif (names.is_row_timestamp_name(name) or names.is_year_name(name)) and not is_categorical(values):
            candidates.append(_detect_time_step_split(name, values.to_numpy(), frame.columns))
        elif names.is_group_name(name) or names.is_subject_name(name) or frame.shape[1] <= _MAX_SEARCH_COLUMNS:
            candidates.append(_detect_group_split(name, frame, sampled_columns))
    return sorted(
        filter(None, candidates),
        key=lambda candidate: (
            not candidate.is_conclusive,
            -candidate.priority,
            names.normalize_name(candidate.rule.column),
        ),
    )


def _to_float_array(values: pd.Series) -> np.ndarray:
    return (values.cat.codes.where(values.notna()) if is_categorical(values) else values).to_numpy(float)


def _detect_group_split(
    name: str, frame: pd.DataFrame, sampled_columns: dict[str, np.ndarray]
) -> SplitCandidate | None:
    is_subject = names.is_subject_name(name)
    is_group = names.is_group_name(name)
    has_id_name = is_subject or is_group
    ids = sampled_columns[name]
    if not is_subject and (
        names.is_location_name(name) or names.is_category_name(name) or names.is_birth_date_name(name)
    ):
        return None
    if not has_id_name and not 0 < compute_collision_probability(ids) < 1 / _MIN_UNIQUE_IDS:
        return None
    row_count = int(frame[name].count())
    group_count = frame[name].nunique()
    min_groups, max_groups = (3, 0.95 * row_count) if has_id_name else (_MIN_UNNAMED_GROUPS, row_count / 3)
    if not min_groups <= group_count <= max_groups or 2 * row_count < len(frame):
        return None
    constant_columns = _find_group_constant_columns(name, frame, sampled_columns, could_be_quantity=not has_id_name)
    reason = f"{name} has {group_count:,} values that repeat"
    if constant_columns:
        reason += f", with {format_truncated_list(constant_columns, 3)} constant within each"
    rule = SplitRule(SplitStrategy.GROUP, name, reason)
    # Non-integer values are not ids, but may be a per-subject measurement in a table without a subject id.
    if (ids[np.isfinite(ids)] % 1).any():
        return SplitCandidate(rule, is_conclusive=False, priority=-1) if len(constant_columns) > 1 else None
    if is_subject and group_count >= (_MIN_SUBJECTS if is_group or constant_columns else _MIN_UNIQUE_IDS):
        return SplitCandidate(rule, is_conclusive=True, priority=3)
    if has_id_name and (group_count >= _MIN_UNIQUE_IDS or names.is_id_name(name)):
        return SplitCandidate(rule, is_conclusive=bool(constant_columns) and group_count >= _MIN_UNIQUE_IDS, priority=1)
    return (
        SplitCandidate(rule, is_conclusive=len(constant_columns) > 1)
        if constant_columns and group_count >= _MIN_UNIQUE_IDS
        else None
    )


def _find_group_constant_columns(
    name: str, frame: pd.DataFrame, sampled_columns: dict[str, np.ndarray], could_be_quantity: bool
) -> list[str]:
    """Return the columns that are constant within each group of column `name`, except its aliases and locations."""
    ids = sampled_columns[name]
    order = np.argsort(ids, kind="stable")[: np.isfinite(ids).sum()]
    pair_indices = np.flatnonzero(ids[order[1:]] == ids[order[:-1]])
    if len(pair_indices) < _MIN_ROW_PAIRS:
        return []
    pair_indices = pair_indices[:: 1 + len(pair_indices) // _MAX_ROW_PAIRS]
    constant_columns = []
    for other_name, values in sampled_columns.items():
        first, second = values[order[pair_indices]], values[order[pair_indices + 1]]
        if (
            other_name == name
            or ((first == second) | (np.isnan(first) & np.isnan(second))).mean() < _MIN_GROUP_AGREEMENT
        ):
            continue
        if names.is_location_name(other_name) or compute_collision_probability(values) > _MAX_OVERALL_AGREEMENT:
            continue
        if is_categorical(frame[other_name]):
            is_derived = frame[other_name].nunique() == frame[name].nunique()
            is_binned = np.count_nonzero(np.diff(values[order])) < frame[other_name].nunique()
        else:
            is_derived = False
            differences = np.diff(values[order])
            is_binned = not ((differences > 0).any() and (differences < 0).any())
        if not (is_derived or (is_binned and could_be_quantity and not is_categorical(frame[name]))):
            constant_columns.append(other_name)
    return sorted(constant_columns, key=names.normalize_name)


class _TimeColumnStats:
    def __init__(self, values: np.ndarray) -> None:
        self.finite_values = values[np.isfinite(values)]
        self.is_complete = len(self.finite_values) == len(values)
        self.unique_values, self.counts = np.unique(self.finite_values, return_counts=True)

    @property
    def is_regular(self) -> bool:
        intervals = np.diff(self.unique_values)
        median_interval = np.median(intervals)
        # The tolerance of 15% of `median_interval` covers month lengths, which differ by up to 10%.
        return bool((abs(intervals - median_interval) <= 0.15 * median_interval).mean() >= _MIN_REGULAR_FRACTION)

    @property
    def has_equal_counts(self) -> bool:
        return bool((self.counts == np.median(self.counts)).mean() >= _MIN_REGULAR_FRACTION)

    @property
    def is_uniform(self) -> bool:
        bin_counts, _ = np.histogram(self.finite_values, 10)
        return bool(bin_counts.min() >= 0.02 * len(self.finite_values))

    def make_candidate(self, name: str, is_conclusive: bool) -> SplitCandidate:
        reason = f"the rows cover {name} evenly" if is_conclusive else f"the rows may be a time series in {name}"
        priority = 2 if names.is_row_timestamp_name(name) else 1
        return SplitCandidate(SplitRule(SplitStrategy.TIME, name, reason), is_conclusive and self.is_complete, priority)


def _detect_date_split(name: str, days: np.ndarray) -> SplitCandidate | None:
    time_stats = _TimeColumnStats(days)
    if names.is_birth_date_name(name) or len(time_stats.unique_values) < _MIN_UNIQUE_TIMES:
        return None
    is_series = time_stats.is_regular and time_stats.has_equal_counts
    if names.is_entity_date_name(name):
        return time_stats.make_candidate(name, is_series)
    if names.is_row_timestamp_name(name):
        return time_stats.make_candidate(name, time_stats.is_uniform or time_stats.is_regular)
    could_be_birth_dates = np.ptp(time_stats.unique_values) > _LIFETIME_DAYS
    covers_range = time_stats.is_uniform and (time_stats.is_regular or names.is_event_date_name(name))
    return time_stats.make_candidate(name, is_series or (covers_range and not could_be_birth_dates))


def _detect_time_step_split(name: str, values: np.ndarray, columns: Collection[str]) -> SplitCandidate | None:
    """Detect a time split in a numeric column with a time-like name, which may also be a duration or a model year."""
    time_stats = _TimeColumnStats(values)
    is_year = names.is_year_name(name)
    if (
        len(time_stats.unique_values) >= (_MIN_UNIQUE_TIMES if is_year else _MIN_TIME_STEPS)
        and time_stats.is_regular
        and time_stats.has_equal_counts
    ):
        return time_stats.make_candidate(name, is_conclusive=True)
    has_months = is_year and len(time_stats.unique_values) > 2 and "month" in map(names.normalize_name, columns)
    return time_stats.make_candidate(name, is_conclusive=False) if has_months else None


@dataclass(frozen=True)
class Holdout:
    rule: SplitRule = field(default_factory=SplitRule)
    groups: np.ndarray | None = None  # The group id or time rank of each row, across all files.
    caveats: list[str] = field(default_factory=list)


def create_requested_holdout(readers: list[TableReader], split: str) -> Holdout:
    """Return the holdout for the --split value `split`. `readers[0]` contains the training rows."""
    rule = SplitRule.parse(split)
    if rule.is_random:
        return Holdout()
    rule = replace(rule, column=readers[0].raw_table.require_column(rule.column, "It was passed to --split."))
    return Holdout(rule, _compute_split_groups(readers, rule))


def select_detected_holdout(readers: list[TableReader], candidates: list[SplitCandidate]) -> Holdout:
    """Return the holdout for `candidates`, which must be sorted with the strongest evidence first."""
    if not candidates:
        return Holdout()
    best = candidates[0]
    other_caveats = [
        candidate.caveat
        for candidate in candidates
        if candidate.rule.kind is not best.rule.kind and candidate.is_conclusive
    ]
    if not best.is_conclusive:
        return Holdout(
            caveats=list({candidate.rule.kind: candidate.caveat for candidate in reversed(candidates)}.values())
        )
    if any(reader.raw_table.find_column(best.rule.column) is None for reader in readers):
        return Holdout(caveats=[best.caveat])
    groups = _compute_split_groups(readers, best.rule)
    train_groups, held_out_groups = np.split(groups, [len(readers[0].raw_table.frame)])
    overlaps = (
        np.isin(held_out_groups, train_groups)
        if best.rule.kind is SplitStrategy.GROUP
        else held_out_groups < train_groups.max()
    )
    # Keep the random split, so that the validation split resembles the provided test split.
    if 2 * overlaps.sum() > len(held_out_groups):
        caveat = f"The test rows share values of {best.rule.column} with the training rows, or overlap their range"
        return Holdout(caveats=[f"{caveat}, so the scores may not generalize to new values."])
    return Holdout(best.rule, groups, other_caveats[:1])


def _compute_split_groups(readers: list[TableReader], rule: SplitRule) -> np.ndarray:
    raw_columns = [
        reader.get_column(reader.raw_table.require_column(rule.column, "The split requires this column."))
        for reader in readers
    ]
    return _assign_group_ids(raw_columns) if rule.kind is SplitStrategy.GROUP else _compute_time_ranks(raw_columns)


def _assign_group_ids(raw_columns: list[RawColumn]) -> np.ndarray:
    """Return the group id of each row. Each row with a missing value forms a separate group."""
    case_sensitive = raw_columns[0].case_sensitive_codes
    values = [
        pd.Series(raw_column.parse_categories(case_sensitive)).where(raw_column.present_mask)
        for raw_column in raw_columns
    ]
    groups, unique_values = pd.factorize(pd.concat(values))
    groups[groups < 0] = len(unique_values) + np.arange((groups < 0).sum())
    return groups


def _compute_time_ranks(raw_columns: list[RawColumn]) -> np.ndarray:
    train_column = raw_columns[0]
    column_type = ColumnType.DATE if train_column.has_date_format else ColumnType.NUMBER
    try:
        column = build_column_schema(train_column, column_type)
    except BadInputError as error:
        raise BadInputError(f"{error} --split time:{train_column.name} requires dates or numbers.") from None
    times = []
    for raw_column in raw_columns:
        raw_column.training_conventions = ParsingConventions(decimal=column.decimal, date_order=column.order)
        times.append(np.asarray(parse_feature_values(raw_column, column)))
        if np.isnan(times[-1]).any():
            raise raw_column.make_cell_error(
                np.isnan(times[-1]),
                f"is not a {column_type}, and --split time:{train_column.name} requires one in every row",
            )
    return np.unique(np.concatenate(times), return_inverse=True)[1]
