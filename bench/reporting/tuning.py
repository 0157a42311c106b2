"""The section on --tune: default and tuned scores, hyperparameter importances and ranking changes."""

from bench.analysis.labels import format_field_name
from bench.analysis.scores import TrialGroup, rank_by_test_score
from bench.analysis.sweeps import TuningSummary
from bench.reporting.formatting import MAX_LISTED_NAMES, format_score, make_number_cell, make_score_cell
from bench.reporting.overview import Section
from bench.storage.figures import Cell, Chart, Row, Table

_REPORTED_RECIPE_FIELDS = ("optimizer", "batch_size", "lr", "muon_lr", "weight_decay", "label_smoothing", "warmup")


def summarize_tuning(tuning_results: list[TuningSummary]) -> str:
    if not tuning_results:
        return ""
    effects = "; ".join(map(_describe_tuning_effect, tuning_results[:MAX_LISTED_NAMES]))
    return f"With tuning, {effects}. {_describe_ranking_change(tuning_results)}".strip()


def _describe_tuning_effect(result: TuningSummary) -> str:
    if result.selected_group is result.default_group:
        return f"{result.default_group.label} keeps its default recipe"
    return (
        f"{result.default_group.label} goes from {_format_optional_score(result.default_group)} "
        f"to {_format_optional_score(result.selected_group)}"
    )


def _format_optional_score(group: TrialGroup) -> str:
    return format_score(group.score.value, group.metric) if group.trials else "no score"


def _describe_ranking_change(tuned: list[TuningSummary]) -> str:
    if len(tuned) < 2 or len({result.default_group.run for result in tuned}) > 1:
        return ""
    default_ranking = [
        group.model
        for group in rank_by_test_score([result.default_group for result in tuned if result.default_group.trials])
    ]
    default_ranking += [result.default_group.model for result in tuned if not result.default_group.trials]
    tuned_ranking = [group.model for group in rank_by_test_score([result.selected_group for result in tuned])]
    if default_ranking == tuned_ranking:
        return "The ranking is unchanged."
    return f"The ranking changed, to {', then '.join(tuned_ranking)}."


def build_tuning_section(tuning_results: list[TuningSummary]) -> Section:
    if not tuning_results:
        return Section("Tuning")
    method_text = (
        f"Each model had {tuning_results[0].candidate_count} candidate recipes, evaluated on validation alone "
        "and pruned "
        "after short training runs. The best was then trained in full, with the run's seeds. "
        "It replaces the default only if its validation score is better by one standard error."
    )
    groups = [group for result in tuning_results for group in (result.default_group, result.tuned_group)]
    return Section(
        "Tuning",
        [method_text],
        charts=[_build_importance_chart(result) for result in tuning_results],
        tables=[
            Table.from_rows(
                "",
                [*map(_make_tuning_row, tuning_results), *_make_dummy_baseline_rows(tuning_results[0].default_group)],
            ),
            Table.from_rows(
                "The recipes of the first trials",
                [_make_recipe_row(group) for group in groups if group.is_network],
            ),
            Table.from_rows(
                "Gradient boosting hyperparameters",
                [_make_argument_row(group) for group in groups if not group.is_network],
            ),
        ],
    )


def _make_tuning_row(result: TuningSummary) -> Row:
    metric = result.default_group.metric
    row: Row = {"Model": result.default_group.label}
    for name, group in {"Default": result.default_group, "Tuned": result.selected_group}.items():
        row[f"{name}: test"] = make_score_cell(group.score, metric) if group.trials else str(group.status)
    for name, group in {"Default": result.default_group, "Searched": result.tuned_group}.items():
        row[f"{name}: validation"] = Cell(format_score(group.val_score, metric), group.val_score)
    selection = "searched" if result.selected_group is result.tuned_group else "default"
    return row | {"Selected": selection, "Search time": make_number_cell(result.search_seconds, " s")}


def _make_dummy_baseline_rows(group: TrialGroup) -> list[Row]:
    dummy = group.dummy_baseline
    return [{"Model": dummy.label, "Default: test": make_score_cell(dummy.score, group.metric)}] if dummy else []


def _make_recipe_row(group: TrialGroup) -> Row:
    recipe = group.records[0].recipe
    row: Row = {
        "Model": group.label,
        **{name: _make_hyperparameter_cell(getattr(recipe, name)) for name in _REPORTED_RECIPE_FIELDS},
    }
    return row if recipe and recipe.optimizer == "muon" else row | {"muon_lr": None}


def _make_argument_row(group: TrialGroup) -> Row:
    return {
        "Model": group.label,
        **{name: _make_hyperparameter_cell(value) for name, value in group.records[0].arguments.items()},
    }


def _make_hyperparameter_cell(value: object) -> Cell | str:
    if isinstance(value, int | float):
        return Cell(f"{value:.3g}" if isinstance(value, float) else str(value), value)
    return str(value)


def _build_importance_chart(result: TuningSummary) -> Chart:
    chart = Chart(f"Hyperparameter importance for {result.default_group.label}", "bars", "importance", percent="x")
    chart.caption = (
        "fANOVA importances for the validation loss after the shortest training run. The base is the starting recipe."
    )
    for name, importance in sorted(result.importances.items(), key=lambda item: -item[1]):
        chart.add_point(result.default_group.model, importance, format_field_name(name))
    return chart
