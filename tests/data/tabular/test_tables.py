"""Tests of loading tables in different formats, and of cross-validated runs on a table."""

import csv
import re
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import bench
from bench import BadInputError
from bench.data.tabular.cells import TableReader
from bench.data.tabular.readers import STRING_DTYPE, RawTable, read_raw_table
from bench.modeling.weights import read_tensors
from bench.reporting.page import render_page
from datafiles import load_test_dataset
from tables import get_column_types, load_table, write_table


def to_csv(table, **options):
    return table.to_csv(index=False, **options)


def format_indian_grouping(price):
    return re.sub(r"^(\d)(\d\d,)", r"\1,\2", f"{price:,.0f}")


def parse_numbers(strings):
    raw_table = RawTable("file", pd.DataFrame({"x": pd.Series(strings, dtype=STRING_DTYPE)}), ";")
    return TableReader(raw_table).get_column("x").numbers.values.tolist()


CSV_SERIALIZERS = {
    "semicolons": lambda table: to_csv(table, sep=";", decimal=","),
    "utf-16-tabs": lambda table: to_csv(table, sep="\t").encode("utf-16"),
    "byte-order-mark": lambda table: to_csv(table, lineterminator="\r\n").encode("utf-8-sig"),
    "carriage-returns": lambda table: to_csv(table, lineterminator="\r").rstrip(),
    "whitespace-line": lambda table: to_csv(table).replace("\n7,", "\n  \n7,"),
    "spaces-before-quotes": lambda table: to_csv(table, quoting=csv.QUOTE_ALL).replace(",", ", "),
    "trailing-delimiter-on-all-rows": lambda table: to_csv(table).replace("\n", ",\n").replace(",\n", "\n", 1),
    "trailing-delimiter-on-one-row": lambda table: to_csv(table).replace("\n7,", ",,\n7,"),
    "concatenated-files": lambda table: to_csv(table[:20]) + to_csv(table[20:]),
    "target-name-in-preamble": lambda table: "Predicted,price\nRows,240\n" + to_csv(table),
    "trailing-period": lambda table: to_csv(table).replace("None", "None.", 1),
    "compact-dates": lambda table: to_csv(table, date_format="%Y%m%d"),
    "units": lambda table: to_csv(
        table.assign(area=table.area.map("{} m²".format), rooms=table.rooms.map("{} rooms".format))
    ),
    "indian-grouping": lambda table: to_csv(table.assign(price=table.price.map(format_indian_grouping))),
    "title": lambda table: "House price, by sale\n\n" + to_csv(table),
    "padded-title": lambda table: "Houses,,,,,\n,,,,,\n" + to_csv(table) + ",,,,,\n",
    "empty-rows": lambda table: to_csv(table).replace("\n", "\n\n", 7),
    "padded-fields": lambda table: to_csv(table).replace(",", " , "),
    "uppercase": lambda table: to_csv(table).upper(),
    "day-first": lambda table: to_csv(table, date_format="%d/%m/%Y"),
    "month-first": lambda table: to_csv(table, date_format="%m/%d/%y"),
    "month-names": lambda table: to_csv(table, date_format="%d %b %Y"),
    "thousands-separators": lambda table: to_csv(table.assign(price=table.price.map("${:,.0f}".format))),
    "decomposed-accents": lambda table: unicodedata.normalize("NFD", to_csv(table)),
    "fullwidth-digits": lambda table: to_csv(table).replace("7", "\uff17"),
    "reversed-rows-and-columns": lambda table: to_csv(table.iloc[::-1, ::-1]),
}


@pytest.fixture(scope="module")
def house_csv(house_table, tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("houses"), house_table)


@pytest.fixture(scope="module")
def expected_fingerprint(house_csv):
    return load_test_dataset(house_csv, target="price").info.fingerprint


@pytest.mark.parametrize("serialize", CSV_SERIALIZERS.values(), ids=CSV_SERIALIZERS)
@pytest.mark.integration
def test_csv_dialect_preserves_fingerprint(tmp_path, house_table, expected_fingerprint, serialize):
    assert load_table(tmp_path, serialize(house_table), "price").info.fingerprint == expected_fingerprint


def test_parquet_matches_csv(tmp_path, house_table, expected_fingerprint):
    house_table.to_parquet(tmp_path / "houses.parquet")
    assert load_test_dataset(tmp_path / "houses.parquet", target="price").info.fingerprint == expected_fingerprint


def test_xlsx_matches_csv(tmp_path, house_table, expected_fingerprint):
    with pd.ExcelWriter(tmp_path / "houses.xlsx") as writer:
        pd.DataFrame({"Notes": ["none"]}).to_excel(writer, sheet_name="About")
        house_table.to_excel(writer, sheet_name="Data", index=False, startrow=2, startcol=1)
    assert load_test_dataset(tmp_path / "houses.xlsx", target="price").info.fingerprint == expected_fingerprint


@pytest.fixture(scope="module")
def mixed_type_dataset(house_table, tmp_path_factory):
    area = house_table.area.astype(object).mask(house_table.Id % 40 == 0, "?")
    table = house_table.assign(area=area, version=1, flag=house_table.Id % 2 == 0)
    return load_table(tmp_path_factory.mktemp("mixed"), table, "price")


def test_column_types_are_inferred(mixed_type_dataset):
    column_types = list(get_column_types(mixed_type_dataset).values())
    assert column_types == ["id", "number", "number", "category", "date", "constant", "category"]


def test_question_mark_is_missing_number(mixed_type_dataset):
    assert mixed_type_dataset.table.area.isna().sum() == 6


def test_na_and_none_are_categories(mixed_type_dataset):
    assert set(mixed_type_dataset.table.garage) == {"na", "none", "détaché"}


def test_dates_are_days_since_epoch(mixed_type_dataset, house_table):
    assert mixed_type_dataset.table.sold[0] == (house_table.sold[0] - pd.Timestamp(0)).days


def test_continuous_target_is_regression(mixed_type_dataset):
    assert mixed_type_dataset.info.task.name == "regression"


def test_low_cardinality_target_is_classification(house_csv):
    assert load_test_dataset(house_csv, target="rooms").info.classes == list("123456")


def test_inferred_task_is_noted(house_csv):
    notes = load_test_dataset(house_csv, target="rooms").info.notes
    assert "rooms has 6 unique integer values, treated as classes" in notes[0]


def test_report_lists_unparsed_values_and_excluded_columns(tmp_path, house_table, run):
    area = house_table.area.astype(object).mask(house_table.Id % 80 == 0, "ask the agent")
    path = write_table(tmp_path, house_table.assign(area=area, version=1))
    html = run(dataset=path, target="price", epochs=1, no_boosting=True).report.read_text(encoding="utf-8")
    assert "3 cells that are not numbers count as missing" in html
    assert "Excluded columns: Id (id), version (constant)." in html


@pytest.mark.integration
@given(st.lists(st.integers(-(10**10), 10**10), min_size=1, max_size=20), st.sampled_from([".,", ",.", ", ", ".'"]))
def test_decimal_and_thousands_separators_are_inferred(cents, separators):
    strings = [f"{value / 100:,.2f}".translate(str.maketrans(".,", separators)) for value in cents]
    assert parse_numbers(strings) == [value / 100 for value in cents]


@pytest.mark.parametrize("text", ["(1,250.5)", "1,250.5-", "\u22121250.5", "-$1\u202f250.5"])
def test_negative_number_formats_are_parsed(text):
    assert parse_numbers([text]) == [-1250.5]


@pytest.mark.integration
@given(st.lists(st.text(st.characters(categories=["L", "So"], max_codepoint=0x9FFF), min_size=1), min_size=1))
@example(["Raë Tôvé-Duçvödé", "Zürich"])
def test_utf8_takes_precedence_over_code_page(tmp_path_factory, words):
    path = write_table(tmp_path_factory.mktemp("text"), "word,price\n" + "".join(f"{word},1\n" for word in words * 9))
    assert read_raw_table(path, ["price"], "cp1252").frame.word.tolist() == words * 9


def make_ambiguous_csv(value_template):
    return "x;y\n" + "".join(f"{value_template.format(row % 9 + 1)};{row}\n" for row in range(40))


AMBIGUOUS_NUMBER_CSV = make_ambiguous_csv("1.{:03d}")
AMBIGUOUS_DATE_CSV = make_ambiguous_csv("0{}/02/2024")


@pytest.mark.parametrize("text", [AMBIGUOUS_NUMBER_CSV, AMBIGUOUS_DATE_CSV], ids=["number", "date"])
def test_ambiguous_format_is_rejected(tmp_path, text):
    with pytest.raises(BadInputError, match=r"line 2, column 'x'.*is ambiguous. Pass --d"):
        load_table(tmp_path, text)


@pytest.mark.parametrize(
    "text,options,expected_value",
    [(AMBIGUOUS_NUMBER_CSV, {"decimal": "comma"}, 1001), (AMBIGUOUS_DATE_CSV, {"date_order": "day-first"}, 19_754)],
    ids=["number", "date"],
)
def test_option_resolves_ambiguous_format(tmp_path, text, options, expected_value):
    assert load_table(tmp_path, text, **options).table.x[0] == expected_value


@pytest.mark.parametrize(
    "make_content,options,message",
    [
        (to_csv, {"target": "prize"}, "Did you mean price"),
        (to_csv, {"target": None}, "--target"),
        (lambda table: to_csv(table).replace("\n7,", "\n", 1), {}, "line 8: 5 fields"),
        (lambda table: to_csv(table).replace("\n7,", "\n7,7,", 1), {}, "line 8: 7 fields"),
        (lambda table: table.assign(price=table.price.mask(table.Id == 4)), {}, "line 5, column 'price'"),
        (
            lambda table: table.assign(price=table.garage.mask(table.Id == 4)),
            {},
            "line 5, column 'price'.*is not a class label",
        ),
        (lambda table: table.assign(price="a"), {}, "only one class"),
        (lambda table: table.assign(price=["a"] + ["b"] * 239), {}, "'a' has 1"),
        (lambda table: table.assign(price=-table.price), {"log_target": True}, "no logarithm"),
        (to_csv, {"target": "garage", "task": "regression"}, "not a number"),
        (lambda table: table.rename(columns={"rooms": "area"}), {}, "two columns named 'area'"),
        (lambda table: table[:0], {}, "no rows"),
        (lambda table: to_csv(table) + "Total,,,,,9", {}, "totals"),
        (lambda table: "", {}, "is empty"),
    ],
)
def test_invalid_table_is_rejected(tmp_path, house_table, make_content, options, message):
    with pytest.raises(BadInputError, match=message):
        load_table(tmp_path, make_content(house_table), **{"target": "price"} | options).get_split()


def test_cnn_rejects_table(house_csv, run):
    with pytest.raises(BadInputError, match="cnn requires images"):
        run("cnn", dataset=house_csv, target="price")


@pytest.fixture(scope="module")
def cross_validation_run(shared_run, house_csv):
    return shared_run("mlp-256", dataset=house_csv, target="price", log_target=True, folds=3)


@pytest.fixture(scope="module")
def cross_validation_html(cross_validation_run):
    return render_page([cross_validation_run])


@pytest.fixture
def unlabeled_rows(house_table):
    """Return 20 rows in reversed column order, with one unseen category and one missing number."""
    rows = house_table.drop(columns="price").iloc[:20, ::-1].astype({"rooms": object})
    rows.loc[0, "garage"] = "unseen"
    rows.loc[1, "rooms"] = ""
    return rows


class TestCrossValidation:
    def test_trains_each_model_on_each_fold(self, cross_validation_run):
        assert cross_validation_run.summary.fold.tolist() == cross_validation_run.baselines.fold.tolist() == [0, 1, 2]

    def test_log_target_is_scored_by_log_rmse(self, cross_validation_run):
        assert set(cross_validation_run.summary.metric) == {"log_rmse"}
        assert cross_validation_run.summary.test_score.max() < 0.12

    def test_report_includes_gradient_boosting(self, cross_validation_html):
        assert "gradient-boosting" in cross_validation_html

    def test_report_lists_excluded_columns(self, cross_validation_html):
        assert "Excluded columns: Id (id)" in cross_validation_html

    def test_preprocessing_is_fitted_on_training_rows(self, cross_validation_run, house_csv):
        dataset = load_test_dataset(house_csv, target="price", log_target=True, folds=3)
        for fold in range(3):
            checkpoint_path = cross_validation_run.folder / "checkpoints" / f"mlp-256-seed0-fold{fold}.safetensors"
            _, metadata = read_tensors(checkpoint_path)
            assert f'"centre": {dataset.table.area[dataset.get_split(fold).train].median()}' in metadata["table"]

    def test_predict_warns_about_unseen_category(self, cross_validation_run, unlabeled_rows, tmp_path):
        with pytest.warns(bench.DataWarning, match="1 in garage .'unseen' on line 2"):
            bench.predict(cross_validation_run, write_table(tmp_path, unlabeled_rows, sep=";", decimal=","))

    @pytest.mark.filterwarnings("ignore::bench.DataWarning")
    def test_predict_writes_ids_and_targets(self, cross_validation_run, unlabeled_rows, house_table, tmp_path):
        input_path = write_table(tmp_path, unlabeled_rows, sep=";", decimal=",")
        bench.predict(cross_validation_run, input_path, out=tmp_path / "out.csv")
        predictions = pd.read_csv(tmp_path / "out.csv")
        assert list(predictions) == ["Id", "price"]
        assert predictions.Id.tolist() == list(range(1, 21))
        assert np.abs(np.log(predictions.price / house_table.price[:20])).mean() < 0.1

    def test_predict_rejects_missing_column(self, cross_validation_run, unlabeled_rows, tmp_path):
        with pytest.raises(BadInputError, match="is missing the columns area"):
            bench.predict(cross_validation_run, write_table(tmp_path, unlabeled_rows.drop(columns="area")))

    def test_predict_rejects_empty_table(self, cross_validation_run, house_table, tmp_path):
        house_table[:0].to_parquet(tmp_path / "empty.parquet")
        with pytest.raises(BadInputError, match="contains no rows"):
            bench.predict(cross_validation_run, tmp_path / "empty.parquet")


@pytest.fixture(scope="module")
def house_prices_directory(real_data):
    directory = Path(real_data, "house-prices")
    if not directory.is_dir():
        pytest.skip("needs a copy of House Prices")
    return directory


@pytest.fixture(scope="module")
def house_prices_run(shared_run, house_prices_directory):
    return shared_run("mlp", dataset=house_prices_directory / "train.csv", target="SalePrice", log_target=True, folds=5)


@pytest.mark.slow
@pytest.mark.real_data
class TestHousePrices:
    def test_reaches_expected_log_rmse(self, house_prices_run):
        assert house_prices_run.summary.test_score.mean() < 0.135
        assert house_prices_run.baselines.test_score.mean() < 0.135

    @pytest.mark.filterwarnings("ignore::bench.DataWarning")
    def test_predict_writes_valid_submission(self, house_prices_run, house_prices_directory, tmp_path):
        submission = bench.predict(house_prices_run, house_prices_directory / "test.csv", out=tmp_path / "out.csv")
        sample_submission = pd.read_csv(house_prices_directory / "sample_submission.csv")
        assert list(submission) == list(sample_submission)
        assert pd.read_csv(tmp_path / "out.csv").Id.equals(sample_submission.Id)
        assert submission.SalePrice.between(20_000, 2_000_000).all()
