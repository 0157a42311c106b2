"""Tests of inferring column types, reporting them, and overriding them with options."""

import numpy as np
import pandas as pd
import pytest

from bench import BadInputError
from tables import (
    format_summary_and_warnings,
    get_column_types,
    load_table,
    make_noise,
    make_numeric_table,
    write_table,
)

pytestmark = pytest.mark.usefixtures("no_html_report")

BASE_TABLE = make_numeric_table(120).assign(y=500 + make_noise(120))


def repeat_values(*values):
    return np.resize(values, len(BASE_TABLE))


@pytest.fixture
def measure_boosting_rmse(run, tmp_path):
    def measure_rmse(table):
        return run("gradient-boosting", dataset=write_table(tmp_path, table), target="y").baselines.test_score[0]

    return measure_rmse


def test_model_learns_from_time_of_day(measure_boosting_rmse):
    timestamps = pd.date_range("2023-01-01", periods=4800, freq="h")
    targets = (500 + 400 * np.sin(np.pi * timestamps.hour / 12) + make_noise(4800)).round()
    assert measure_boosting_rmse(make_numeric_table(4800).assign(when=timestamps, y=targets)) < 12


def test_model_learns_from_numbers_with_units(measure_boosting_rmse):
    power = np.random.default_rng(7).uniform(40, 300, 2000).round(1)
    table = make_numeric_table(2000).assign(power=[f"{value} bhp" for value in power], y=10 * power + make_noise(2000))
    assert measure_boosting_rmse(table) < 25


def test_model_learns_from_case_sensitive_codes(measure_boosting_rmse):
    genotypes = np.random.default_rng(7).integers(3, size=600)
    table = make_numeric_table(600).assign(
        gene=np.array(["AA", "Aa", "aa"])[genotypes], y=100 * genotypes + make_noise(600)
    )
    assert measure_boosting_rmse(table) < 13


def test_model_learns_from_high_cardinality_category(tmp_path, run):
    rng = np.random.default_rng(7)
    codes = rng.integers(200, size=6000)
    targets = (rng.normal(500, 150, 200)[codes] + make_noise(6000)).round(1)
    table = make_numeric_table(6000).assign(area=98001 + codes, y=targets)
    result = run("mlp-256", dataset=write_table(tmp_path, table), target="y", column="area=category")
    assert result.summary.test_score[0] < 25
    assert result.baselines.test_score[0] < 25
    assert np.sqrt(((result.model().predict(table).y - table.y) ** 2).mean()) < 25


def test_sentinel_date_trains_and_predicts(tmp_path, run):
    table = BASE_TABLE.assign(ends=np.where(BASE_TABLE.index % 10, "2024-05-17", "9999-12-31"))
    result = run(dataset=write_table(tmp_path, table), target="y", epochs=1)
    assert not result.failures
    assert result.model().predict(table).y.notna().all()


@pytest.mark.parametrize(
    "values,category_count",
    [
        (repeat_values("AaBb", "AABB", "aabb"), 3),
        (repeat_values("Yes", "yes", "NO", "no"), 2),
        (repeat_values("Male", "male", "FEMALE", "female"), 2),
        (["m", "ny", *repeat_values("M", "NY")[2:]], 2),
    ],
)
def test_category_case_sensitivity_is_inferred(tmp_path, values, category_count):
    assert load_table(tmp_path, BASE_TABLE.assign(x=values)).table.x.nunique() == category_count


@pytest.mark.parametrize(
    "name,values,column_type,first_value,remark",
    [
        ("x", repeat_values("1.2.3", "1.2.10", "2.1.4", "3.10.12"), "category", "1.2.3", ""),
        ("x", repeat_values("1.2.10", "3.10.12"), "category", "1.2.10", ""),
        ("x", repeat_values("2.1.70", "25.12.70"), "date", 36_526, ""),
        ("x", repeat_values("1970-01-03", "9999-12-31", "0001-01-01"), "date", 2, "80 cells such as '9999-12-31'"),
        ("x", repeat_values("1/2/1970 6:00 PM", "1/25/1970 7:15 AM"), "date", 1.75, ""),
        ("x", repeat_values("1970-01-02T07:00:00+01:00", "1970-03-02T00:00:00Z"), "date", 1.25, ""),
        ("sale_date", 43_831 + np.arange(120), "date", 18_262, "encoded as numbers"),
        ("x", 43_831 + 2 * np.arange(120), "number", 43_831, "spreadsheet serial dates"),
        ("x", repeat_values("14:30", "9:05", "2:15 pm"), "time", 14.5, "parsed as hours"),
        ("x", repeat_values("12,34,567", "1,00,000"), "number", 1_234_567, ""),
        ("x", repeat_values("1 year", "2 years", "3 Years"), "number", 1, "its unit is year"),
        ("x", [*(f"{row} kg" for row in range(119)), "500 g"], "number", 0, "'500 g' on line 121"),
        ("x", [f"{i % 30} {'kg' if i % 3 else 'lb'}" for i in range(120)], "category", "0 lb", "with the same unit"),
        ("x", [f"{i % 30}{'k' if i % 3 else ''}" for i in range(120)], "category", "0", "with the same unit"),
        ("x", repeat_values("May 10", "Jan-20"), "category", "may 10", ""),
        ("x", repeat_values("1st", "2nd", "3rd"), "category", "1st", ""),
        ("ZIP", repeat_values(98001, 98002, 98110), "category", "98001", "its numbers are codes"),
    ],
)
def test_column_type_is_inferred(tmp_path, name, values, column_type, first_value, remark):
    dataset = load_table(tmp_path, BASE_TABLE.assign(**{name: values}))
    assert (get_column_types(dataset)[name], dataset.table[name][0]) == (column_type, first_value)
    summary = format_summary_and_warnings(dataset)
    if remark:
        assert f"{name}: read as" in summary
        assert remark in summary
    else:
        assert f"{name}: read as" not in summary


def test_fraction_among_percentages_is_rejected(tmp_path):
    with pytest.raises(BadInputError, match=r"line 4, column 'x': '0.45' may be a fraction"):
        load_table(tmp_path, BASE_TABLE.assign(x=repeat_values("12%", "80%", "0.45")))


@pytest.mark.parametrize(
    "target,task,remark",
    [("label", "classification", "treated as classes"), ("y", "regression", "--task classification")],
)
def test_integer_target_task_is_inferred_from_name(tmp_path, target, task, remark):
    dataset = load_table(tmp_path, make_numeric_table(480).assign(**{target: np.arange(480) % 24}), target)
    assert dataset.info.task.name == task
    assert remark in format_summary_and_warnings(dataset)


USER_COUNTS = pd.DataFrame(np.random.default_rng(7).integers(1, 800, size=(1000, 2)), columns=["casual", "members"])
LEAKY_FEATURES = make_numeric_table(1000).join(USER_COUNTS.drop(7))
parametrize_leaked_targets = pytest.mark.parametrize(
    "targets,leaky_columns",
    [
        pytest.param(USER_COUNTS.sum(axis=1), "casual,members", id="sum"),
        pytest.param(USER_COUNTS.prod(axis=1), "casual,members", id="product"),
        pytest.param(np.where(USER_COUNTS.casual > 780, "rare", "usual"), "casual", id="threshold"),
        pytest.param(np.sin(USER_COUNTS.members / 100), "members", id="sine"),
    ],
)


@parametrize_leaked_targets
def test_target_leakage_is_reported(tmp_path, targets, leaky_columns):
    dataset = load_table(tmp_path, LEAKY_FEATURES.assign(y=targets))
    assert f"add --ignore {leaky_columns}." in format_summary_and_warnings(dataset)


@parametrize_leaked_targets
def test_ignore_option_removes_target_leakage(tmp_path, targets, leaky_columns):
    dataset = load_table(tmp_path, LEAKY_FEATURES.assign(y=targets), ignore=leaky_columns)
    assert not dataset.info.caveats
    assert not set(leaky_columns.split(",")) & set(dataset.table)


OVERRIDE_TABLE = BASE_TABLE.assign(
    **{"size, cm": range(120), "when": 43_831 + BASE_TABLE.index % 7, "n": repeat_values("1", "2", "3+")}
)


def test_overrides_match_names_case_insensitively(tmp_path):
    dataset = load_table(tmp_path, OVERRIDE_TABLE, ignore=["A,b", "size, cm"], column="WHEN=date,N=number")
    assert list(get_column_types(dataset).values()) == ["ignored", "ignored", "number", "ignored", "date", "number"]


def test_column_override_accepts_name_with_comma(tmp_path):
    assert load_table(tmp_path, OVERRIDE_TABLE, column={"size, cm": "category"}).table["size, cm"].nunique() == 120


@pytest.mark.parametrize(
    "options,message",
    [
        ({"ignore": "aa"}, "Unknown column.*Did you mean a"),
        ({"ignore": "y"}, "y is the target"),
        ({"ignore": "a,b,c,word"}, "no feature columns"),
        ({"column": "a=text"}, "expects NAME=number"),
        ({"column": "word=number"}, "line 2, column 'word'"),
        ({"encoding": "base64"}, "name of a text encoding"),
    ],
)
def test_invalid_override_is_rejected(tmp_path, options, message):
    with pytest.raises(BadInputError, match=message):
        load_table(tmp_path, BASE_TABLE.assign(word=repeat_values("up", "down")), **options)


@pytest.mark.integration
@pytest.mark.parametrize("quiet_flags", [[], ["--quiet"]], ids=["default", "quiet"])
def test_cli_prints_dataset_summary_once(tmp_path, cli, quiet_flags):
    table = BASE_TABLE.assign(id=range(120), speed=repeat_values("3 km/h", "4 km/h"), leak=BASE_TABLE.y)
    arguments = ["--dataset", write_table(tmp_path, table), "--target=y", "--epochs=1", "--measure=accuracy"]
    exit_status, output = cli("run", "--models=linear", *arguments, "--out", tmp_path / "run", *quiet_flags)
    assert exit_status == 0
    assert "leak alone almost predicts the target" in output
    for text in ("regression on y", "86 training, 10 validation, 24 test", "id (id)", "its unit is km/h"):
        assert output.count(text) == 1
        assert quiet_flags or output.index(text) < output.index("Training 2 trials")
