"""Tests of choosing a table's split, and that the resulting test scores are free of leakage."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

import bench
from bench import BadInputError
from bench.analysis.scores import group_trials
from bench.reporting.overview import ReportData
from bench.reporting.summary import build_summary
from datafiles import load_test_dataset
from tables import (
    format_summary_and_warnings,
    get_column_types,
    load_table,
    make_noise,
    make_numeric_table,
    make_random_walk_table,
    make_visits_table,
    write_table,
)

RNG = np.random.default_rng(5)  # For module-level constants only, so that data does not depend on test order.
GROUP_IDS = RNG.integers(60, size=2000)
BASE_TABLE = make_numeric_table(2000).assign(y=make_noise(2000))


def make_random_dates(start_date, day_count):
    return pd.Timestamp(start_date) + pd.to_timedelta(np.random.default_rng(6).integers(day_count, size=2000), "D")


def make_group_attribute(seed):
    """Return a column that is constant within each group of GROUP_IDS."""
    return np.random.default_rng(seed).integers(100, size=60)[GROUP_IDS]


@pytest.fixture(scope="module")
def train_on_table(shared_run, tmp_path_factory):
    """Return a function that trains `models` to predict the column y. The default model exploits any leakage."""

    def train_models(table, models="gradient-boosting", **options):
        return shared_run(models, dataset=write_table(tmp_path_factory.mktemp("table"), table), target="y", **options)

    return train_models


def summarize_run(result):
    return build_summary(ReportData([result]))


def test_duplicate_rows_do_not_leak_into_test_split(train_on_table):
    unique_rows = make_numeric_table(300, "abcdefgh").assign(y=np.random.default_rng(5).choice(["yes", "no"], 300))
    result = train_on_table(pd.concat([unique_rows] * 3))
    assert result.baselines.test_score[0] < 0.65
    assert result.results.datasets["table"].test_copies == 0


@pytest.fixture(scope="module")
def frequent_row_table():
    """Return a table in which 900 of 3,000 rows have identical inputs."""
    inputs = np.vstack([np.zeros((900, 3)), np.random.default_rng(5).uniform(1, 9, (2100, 3)).round(4)])
    labels = np.where((inputs[:, 0] > 8) | (np.arange(3000) < 6), "yes", "no")
    return pd.DataFrame(inputs, columns=list("abc")).assign(y=labels)


def test_frequent_duplicates_keep_folds_balanced(train_on_table, frequent_row_table):
    result = train_on_table(frequent_row_table, folds=5)
    test_sizes = [trial.test.samples for trial in result.results.trials.values()]
    assert result.baselines.test_score.min() > 0.98
    assert max(test_sizes) - min(test_sizes) <= 2


def test_summary_counts_frequent_duplicates(tmp_path, frequent_row_table):
    summary = format_summary_and_warnings(load_table(tmp_path, frequent_row_table))
    assert "900 of the samples have very common inputs" in summary


def test_class_of_frequent_duplicates_is_not_held_out(tmp_path):
    table = BASE_TABLE.assign(y=np.where(GROUP_IDS % 2, "up", "down"))
    table.iloc[:1200] = [0, 0, 0, "idle"]
    assert load_table(tmp_path, table).info.counts["test"] == 160


def test_duplicates_of_discrete_inputs_are_independent_samples(tmp_path):
    rng = np.random.default_rng(5)
    table = pd.DataFrame({"deck": rng.choice(list("abc"), 900), "adult": rng.integers(2, size=900)})
    assert load_table(tmp_path, table.assign(y=make_noise(900))).info.counts == {"train": 648, "val": 72, "test": 180}


@pytest.fixture(scope="module")
def visits_path(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("visits"), make_visits_table())


@pytest.fixture(scope="module")
def visits_run(shared_run, visits_path):
    return shared_run(dataset=visits_path, target="y")


class TestGroupSplit:
    def test_prevents_leakage(self, visits_run, train_on_table):
        assert visits_run.baselines.test_score[0] > 80
        assert train_on_table(make_visits_table(), split="random").baselines.test_score[0] < 15

    def test_summary_states_group_column(self, visits_run):
        assert "split by patient_id" in summarize_run(visits_run).context

    def test_summary_reports_no_gain_over_dummy_baseline(self, visits_run):
        assert "No model significantly beats the dummy baseline" in summarize_run(visits_run).caveats[0]

    def test_predictions_include_group_column(self, visits_run, visits_path):
        assert list(bench.predict(visits_run, visits_path)) == ["row", "patient_id", "y"]

    def test_resume_rejects_different_split(self, visits_run, visits_path, run):
        with pytest.raises(BadInputError, match="different run"):
            run(dataset=visits_path, target="y", split="group:age", out=visits_run.folder)

    @pytest.mark.parametrize("visits_per_patient", [10, 200])
    def test_interval_width_depends_on_group_count(self, train_on_table, visits_per_patient):
        table = make_visits_table(visits_per_patient=visits_per_patient)
        result = train_on_table(table, "linear", epochs=1, no_boosting=True)
        score = group_trials(result.results)[0].dummy_baseline.score
        assert score.half_width / score.value > 0.3


@pytest.fixture(scope="module")
def random_walk_run(train_on_table):
    return train_on_table(make_random_walk_table())


@pytest.fixture(scope="module")
def time_fold_run(train_on_table):
    return train_on_table(make_random_walk_table(400), "linear", folds=3, epochs=1)


@pytest.fixture(scope="module")
def single_period_run(train_on_table):
    table = BASE_TABLE.assign(wave=GROUP_IDS % 4)
    return train_on_table(table, "linear", split="time:wave", epochs=1, no_boosting=True)


class TestTimeSplit:
    def test_prevents_leakage(self, random_walk_run, train_on_table):
        random_split_run = train_on_table(make_random_walk_table(), split="random")
        assert random_walk_run.baselines.test_score[0] > 3 * random_split_run.baselines.test_score[0]

    def test_caption_mentions_test_periods(self, random_walk_run):
        assert "test periods" in ReportData([random_walk_run]).results_table.caption

    def test_folds_have_equal_test_sizes(self, time_fold_run):
        assert [trial.test.samples for trial in time_fold_run.results.trials.values()] == [100] * 6

    def test_trained_model_uses_single_fold(self, time_fold_run):
        assert len(time_fold_run.model().modules) == 1

    def test_single_test_period_has_interval(self, single_period_run):
        assert group_trials(single_period_run.results)[0].score.half_width > 0.3

    def test_single_test_period_adds_caveat(self, single_period_run):
        assert "one value of wave" in summarize_run(single_period_run).caveats[0]


class SplitCase(NamedTuple):
    table: pd.DataFrame
    expected_split: str
    has_caveat: bool


def make_split_case(case_id, expected_split, has_caveat=False, row_count=2000, **columns):
    return pytest.param(SplitCase(BASE_TABLE[:row_count].assign(**columns), expected_split, has_caveat), id=case_id)


ATTRIBUTES = [make_group_attribute(seed) for seed in range(3)]
DENSE_DATES = make_random_dates("2020-01-01", 100)
SPARSE_DATES = make_random_dates("2020-01-01", 9000)
SPLIT_CASES = [
    make_split_case("numeric-subject-id", "group:SpeakerID", SpeakerID=GROUP_IDS),
    make_split_case("string-subject-id", "group:participant", participant=[f"P{group}" for group in GROUP_IDS]),
    make_split_case("rarely-repeated-subject", "group:patient_nbr", patient_nbr=RNG.integers(3000, size=2000)),
    make_split_case("id-with-attribute", "group:machine_id", machine_id=GROUP_IDS, weight=ATTRIBUTES[0]),
    make_split_case(
        "category-with-attributes",
        "group:herd",
        herd=[f"h{group}" for group in GROUP_IDS],
        p=ATTRIBUTES[0],
        q=ATTRIBUTES[1],
    ),
    make_split_case("business-days", "time:stand", stand=pd.bdate_range("2010-01-01", periods=2000)),
    make_split_case("months", "time:m", row_count=90, m=pd.period_range("2010-01", periods=90, freq="M")),
    make_split_case("creation-date", "time:created_at", created_at=SPARSE_DATES),
    make_split_case("datetime-suffix", "time:tpep_dropoff_datetime", tpep_dropoff_datetime=SPARSE_DATES),
    make_split_case("unix-time", "time:timestamp", timestamp=RNG.integers(16 * 10**8, 17 * 10**8, 2000)),
    make_split_case("step-counter", "time:t", t=range(2000)),
    make_split_case("country-year-panel", "time:Year", country=np.arange(2000) // 40, Year=1980 + np.arange(2000) % 40),
    make_split_case("year-of-manufacture", "random", year=1960 + GROUP_IDS),
    make_split_case(
        "store-date-panel", "time:date", has_caveat=True, store_id=GROUP_IDS, size=ATTRIBUTES[0], date=DENSE_DATES
    ),
    make_split_case("patient-date-panel", "group:patient", has_caveat=True, patient=GROUP_IDS, date=DENSE_DATES),
    make_split_case("date-of-birth", "random", DateOfBirth=make_random_dates("2001-01-01", 300)),
    make_split_case("zip-code", "random", zip_code=98001 + GROUP_IDS, income=ATTRIBUTES[0], density=ATTRIBUTES[1]),
    make_split_case(
        "location-with-coordinates",
        "random",
        cp=[f"N{group}" for group in GROUP_IDS],
        lat=ATTRIBUTES[0],
        lon=ATTRIBUTES[1],
    ),
    make_split_case("category-id", "random", category_id=GROUP_IDS, tax=ATTRIBUTES[0]),
    make_split_case("binned-quantity", "random", age=GROUP_IDS, decade=GROUP_IDS // 10, left=90 - GROUP_IDS),
    make_split_case("subject-attribute", "random", user_age=GROUP_IDS),
]


@pytest.fixture(scope="module", params=SPLIT_CASES)
def split_case(request):
    return request.param


@pytest.fixture(scope="module")
def split_case_info(split_case, tmp_path_factory):
    return load_table(tmp_path_factory.mktemp("split"), split_case.table).info


@pytest.mark.integration
def test_split_is_inferred_from_columns(split_case, split_case_info):
    assert str(split_case_info.split) == split_case.expected_split
    assert bool(split_case_info.caveats) == split_case.has_caveat


@pytest.mark.integration
def test_inferred_split_ignores_row_and_column_order(split_case, split_case_info, tmp_path):
    assert load_table(tmp_path, split_case.table.iloc[::-1, ::-1]).info.fingerprint == split_case_info.fingerprint


POSSIBLE_DEPENDENCE_COLUMNS = {
    "group:store_id": {"store_id": GROUP_IDS},
    "group:session": {"session": GROUP_IDS},
    "group:height": {"height": ATTRIBUTES[0] + GROUP_IDS / 100, "p": ATTRIBUTES[1], "q": ATTRIBUTES[2]},
    "time:year": {"year": 2000 + GROUP_IDS % 5, "Month": 1 + GROUP_IDS // 5},
    "time:hire_date": {"hire_date": DENSE_DATES},
    "time:expires": {"expires": SPARSE_DATES},
    "time:date": {"date": DENSE_DATES.where(GROUP_IDS > 0)},
}


@pytest.mark.parametrize("suggested_split", POSSIBLE_DEPENDENCE_COLUMNS)
def test_possible_dependence_adds_caveat(tmp_path, suggested_split):
    info = load_table(tmp_path, BASE_TABLE.assign(**POSSIBLE_DEPENDENCE_COLUMNS[suggested_split])).info
    assert info.split.is_random
    assert f"--split {suggested_split}" in info.caveats[0]


@pytest.mark.parametrize("columns", POSSIBLE_DEPENDENCE_COLUMNS.values(), ids=POSSIBLE_DEPENDENCE_COLUMNS)
@pytest.mark.integration
def test_explicit_random_split_suppresses_caveat(tmp_path, columns):
    assert not load_table(tmp_path, BASE_TABLE.assign(**columns), split="random").info.caveats


@pytest.mark.parametrize("suggested_split", POSSIBLE_DEPENDENCE_COLUMNS)
def test_split_caveat_is_first_in_summary(train_on_table, suggested_split):
    table = BASE_TABLE.assign(**POSSIBLE_DEPENDENCE_COLUMNS[suggested_split])
    result = train_on_table(table, "linear", epochs=1, no_boosting=True)
    assert result.results.datasets["table"].split.is_random
    assert f"--split {suggested_split}" in summarize_run(result).caveats[0]


def test_ignored_column_still_defines_groups(tmp_path):
    dataset = load_table(tmp_path, make_visits_table(), ignore="Patient ID")
    assert str(dataset.info.split) == "group:patient_id"
    assert "patient_id" not in dataset.table


def test_groups_with_duplicate_rows_are_merged(tmp_path):
    table = make_visits_table(visits_per_patient=5)
    info = load_table(tmp_path, pd.concat([table, table.assign(patient_id=table.patient_id + 40)])).info
    assert info.split.column == "patient_id"
    assert info.test_copies == 0


@pytest.mark.parametrize(
    "options,message",
    [
        ({"split": "groups"}, "must be random, time:COLUMN or group:COLUMN"),
        ({"split": "group:patient"}, "Did you mean patient_id"),
        ({"split": "group:site"}, "has 2 groups in 'site'"),
        ({"split": "time:site"}, "line 2.*requires dates or numbers"),
        ({"split": "time:seen"}, "line 4, column 'seen'.*requires one in every row"),
        ({"folds": 50}, "40 groups.*needs 50"),
    ],
)
def test_invalid_split_is_rejected(tmp_path, options, message):
    table = make_visits_table().assign(site=["north", "south"] * 1000, seen=pd.Series(range(2000)).drop(2))
    with pytest.raises(BadInputError, match=message):
        load_table(tmp_path, table, **options).get_split()


MEMBER_TABLE = BASE_TABLE.assign(member=np.where(GROUP_IDS % 2, "yes", "no"), y=np.where(GROUP_IDS < 30, "Low", "High"))
TRAIN_ROWS = MEMBER_TABLE[:1500]
# The test rows format their booleans and class names differently from the training rows.
TEST_ROWS = MEMBER_TABLE[1500:].assign(member=GROUP_IDS[1500:] % 2, y=MEMBER_TABLE.y.str.upper())


def write_split_tables(directory, test_rows, **csv_options):
    write_table(directory, TRAIN_ROWS, "data/train.csv")
    return write_table(directory, test_rows, "data/Test.csv", **csv_options).parent


@pytest.fixture(scope="module")
def split_directory(tmp_path_factory):
    return write_split_tables(tmp_path_factory.mktemp("splits"), TEST_ROWS.iloc[:, ::-1], sep=";", decimal=",")


@pytest.fixture(scope="module")
def provided_split_dataset(split_directory):
    return load_test_dataset(split_directory / "train.csv", target="y", test=split_directory / "Test.csv")


def test_test_file_defines_test_split(provided_split_dataset):
    assert sorted(provided_split_dataset.get_split().test) == list(range(1500, 2000))
    assert provided_split_dataset.info.counts["val"] == 150


def test_test_file_uses_training_schema(provided_split_dataset):
    dataset = provided_split_dataset
    assert dataset.table.member.tolist() == MEMBER_TABLE.member.tolist()
    assert np.array(dataset.info.classes)[dataset.targets].tolist() == MEMBER_TABLE.y.tolist()


def test_test_file_is_detected_in_directory(split_directory, provided_split_dataset):
    assert load_test_dataset(split_directory, target="y").info.fingerprint == provided_split_dataset.info.fingerprint


def test_test_dataframe_matches_test_file(provided_split_dataset):
    dataset = load_test_dataset(TRAIN_ROWS, target="y", test=TEST_ROWS)
    assert dataset.info.fingerprint == provided_split_dataset.info.fingerprint


def test_unknown_test_class_is_rejected(tmp_path):
    with pytest.raises(BadInputError, match=r"line 2, column 'y'.*not one of the training classes"):
        load_test_dataset(write_split_tables(tmp_path, TEST_ROWS.assign(y="medium")), target="y")


def test_unlabeled_test_file_is_not_scored(tmp_path):
    dataset = load_test_dataset(write_split_tables(tmp_path, TEST_ROWS.drop(columns="y")), target="y")
    assert "Test.csv has no y, so it is not scored" in format_summary_and_warnings(dataset)


def test_disjoint_test_groups_select_group_validation():
    table = make_visits_table()
    info = load_test_dataset(table[:1500], target="y", test=table[1500:]).info
    assert info.group_counts == {"train": 27, "val": 3, "test": 10}
    assert not info.caveats


def test_overlapping_test_groups_select_random_validation():
    table = make_visits_table()
    info = load_test_dataset(table[::2], target="y", test=table[1::2]).info
    assert info.split.is_random
    assert "share values of patient_id" in info.caveats[0]


@pytest.mark.real_data
@pytest.mark.parametrize(
    "relative_path,target,expected_split",
    [
        ("tables/parkinsons.csv", "total_UPDRS", "group:subject#"),
        ("tables/bike.csv", "cnt", "time:dteday"),
        ("tables/winequality-red.csv", "quality", "random"),
        ("tables/adult-3000.csv", "target", "random"),
        ("house-prices/train.csv", "SalePrice", "random"),
    ],
)
def test_split_is_inferred_for_real_tables(real_data, relative_path, target, expected_split):
    path = Path(real_data, relative_path)
    if not path.is_file():
        pytest.skip(f"needs {relative_path}")
    dataset = load_test_dataset(path, target=target)
    assert str(dataset.info.split) == expected_split
    # The only expected caveat is that motor_UPDRS leaks the target of parkinsons.csv.
    assert len(dataset.info.caveats) == int("motor_UPDRS" in get_column_types(dataset))
    assert all("motor_UPDRS" in caveat for caveat in dataset.info.caveats)
