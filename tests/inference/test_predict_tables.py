"""Tests that `predict` parses new rows with the training schema, and preserves IDs and class names in its output."""

import numpy as np
import openpyxl
import pandas as pd
import pytest

import bench
from bench import BadInputError
from tables import make_noise, make_numeric_table, write_table

pytestmark = pytest.mark.integration

RNG = np.random.default_rng(8)
DISCOUNTS = RNG.integers(2, 100, size=400)
MEMBER_FLAGS = RNG.integers(2, size=400)
SALES_TABLE = pd.DataFrame(
    {
        "sku": ["=1+1", "0042", *(f"S{index:04}" for index in range(398))],
        "discount": [f"{discount}%" for discount in DISCOUNTS],
        "member": np.where(MEMBER_FLAGS, "TRUE", "FALSE"),
        "gift": RNG.integers(2, size=400),
        "weight": [f"{weight} kg" for weight in range(399)] + ["ask"],
        "sold": pd.Timestamp("2020-01-01") + pd.to_timedelta(RNG.integers(12, size=400), "D"),
        "town": RNG.choice(["Évora", "Porto"], 400),
    }
)
INPUT_ROWS = SALES_TABLE.head(8)


@pytest.fixture(scope="module")
def sales_run(shared_run, tmp_path_factory):
    table = SALES_TABLE.assign(y=10 * DISCOUNTS + 300 * MEMBER_FLAGS + make_noise(400))
    path = write_table(tmp_path_factory.mktemp("sales"), table, encoding="cp1252")
    return shared_run(dataset=path, target="y", encoding="cp1252", no_boosting=True)


@pytest.fixture(scope="module")
def expected_predictions(sales_run, tmp_path_factory):
    return bench.predict(sales_run, write_table(tmp_path_factory.mktemp("inputs"), INPUT_ROWS))


@pytest.fixture
def predict_csv(sales_run, tmp_path):
    """Return a function that writes `table` as CSV with `csv_options`, and predicts that file."""

    def write_and_predict(table, output_path=None, date_order=None, **csv_options):
        path = write_table(tmp_path, table, **csv_options)
        return bench.predict(sales_run, path, out=output_path, date_order=date_order)

    return write_and_predict


def test_predictions_have_id_and_target_columns(expected_predictions):
    assert list(expected_predictions) == ["sku", "y"]


@pytest.mark.parametrize(
    "table,options",
    [
        pytest.param(INPUT_ROWS.assign(member=MEMBER_FLAGS[:8]), {}, id="boolean-as-integer"),
        pytest.param(INPUT_ROWS.assign(member=np.where(MEMBER_FLAGS[:8], "Yes", "no")), {}, id="boolean-as-yes-no"),
        pytest.param(INPUT_ROWS.assign(gift=INPUT_ROWS.gift == 1), {}, id="integer-as-boolean"),
        pytest.param(INPUT_ROWS.assign(discount=DISCOUNTS[:8], weight=range(8)), {}, id="no-units"),
        pytest.param(INPUT_ROWS.assign(town=INPUT_ROWS.town.str.upper()), {"sep": ";"}, id="uppercase-semicolons"),
        pytest.param(INPUT_ROWS, {"encoding": "cp1252"}, id="cp1252"),
        pytest.param(INPUT_ROWS, {"date_format": "%d/%m/%Y", "date_order": "day-first"}, id="day-first"),
    ],
)
def test_value_format_preserves_predictions(predict_csv, expected_predictions, table, options):
    pd.testing.assert_frame_equal(predict_csv(table, **options), expected_predictions)


def test_xlsx_percent_format_matches_csv(sales_run, expected_predictions, tmp_path):
    path = tmp_path / "inputs.xlsx"
    INPUT_ROWS.assign(discount=DISCOUNTS[:8] / 100).to_excel(path, index=False)
    workbook = openpyxl.load_workbook(path)
    for cell in workbook.active["B"][1:]:
        cell.number_format = "0%"
    workbook.save(path)
    assert bench.predict(sales_run, path).y.tolist() == expected_predictions.y.tolist()


@pytest.mark.parametrize(
    "column,value",
    [
        ("weight", "heavy"),
        ("weight", "12 lb"),
        ("discount", "0.45"),
        ("member", "maybe"),
        ("sold", "soon"),
        ("gift", "5%x"),
    ],
)
def test_unparsable_value_error_states_location(predict_csv, column, value):
    table = SALES_TABLE.astype(str)
    table.loc[5, column] = value
    with pytest.raises(BadInputError, match=f"line 7, column '{column}': '{value}'"):
        predict_csv(table)


def test_training_na_values_are_missing(predict_csv):
    assert predict_csv(INPUT_ROWS.assign(weight="Ask")).equals(predict_csv(INPUT_ROWS.assign(weight="")))


def test_cli_accepts_suggested_date_order_option(sales_run, tmp_path, cli):
    path = write_table(tmp_path, INPUT_ROWS, date_format="%d/%m/%Y")
    arguments = ["predict", sales_run.folder, path, "--out", tmp_path / "out.csv"]
    exit_status, output = cli(*arguments)
    assert exit_status == 2
    assert "--date-order day-first" in output
    assert cli(*arguments, "--date-order", "day-first")[0] == 0


def test_row_numbers_count_blank_rows(predict_csv):
    lines = INPUT_ROWS.drop(columns="sku").head(3).to_csv(index=False).splitlines()
    with pytest.warns(bench.DataWarning, match="Blank rows"):
        assert predict_csv("\n".join([*lines[:2], "", ",,,,,", *lines[2:]])).row.tolist() == [1, 4, 5]


def test_row_without_features_warns(predict_csv):
    with pytest.warns(bench.DataWarning, match=r"no value that the model uses.*line 10"):
        predict_csv(INPUT_ROWS.to_csv(index=False) + "S9,-,,-,,,\n")


OUTPUT_READERS = {"csv": pd.read_csv, "parquet": pd.read_parquet, "xlsx": pd.read_excel}


@pytest.mark.parametrize("extension,first_id", [("csv", "'=1+1"), ("parquet", "=1+1"), ("xlsx", "=1+1")])
def test_output_file_preserves_ids_and_values(predict_csv, tmp_path, extension, first_id):
    output_path = tmp_path / f"out.{extension}"
    expected = predict_csv(INPUT_ROWS, output_path)
    actual = OUTPUT_READERS[extension](output_path)
    assert actual.sku.tolist() == [first_id, *INPUT_ROWS.sku[1:]]
    assert actual.y.tolist() == pytest.approx(expected.y, rel=1e-14)


@pytest.mark.parametrize("extension", OUTPUT_READERS)
def test_previous_output_is_overwritten(predict_csv, tmp_path, extension):
    output_path = tmp_path / f"out.{extension}"
    predict_csv(INPUT_ROWS[:3], output_path)
    expected = predict_csv(INPUT_ROWS, output_path)
    assert OUTPUT_READERS[extension](output_path).y.tolist() == pytest.approx(expected.y, rel=1e-14)


@pytest.mark.parametrize("extension,write", [("parquet", pd.DataFrame.to_parquet), ("xlsx", pd.DataFrame.to_excel)])
def test_user_file_is_not_overwritten(predict_csv, tmp_path, extension, write):
    output_path = tmp_path / f"out.{extension}"
    predict_csv(INPUT_ROWS, output_path)
    write(OUTPUT_READERS[extension](output_path), output_path)
    with pytest.raises(BadInputError, match="not an earlier output"):
        predict_csv(INPUT_ROWS, output_path)


@pytest.mark.parametrize("classes", [["007", "010", "042"], ["0.0", "1.0"], ["+1", "-1"], ["01", "1"]])
def test_numeric_class_names_are_preserved(run, no_html_report, tmp_path, classes):
    path = write_table(tmp_path, make_numeric_table(120).assign(y=np.resize(classes, 120)))
    predictions = bench.predict(run(dataset=path, target="y", epochs=1, no_boosting=True), path)
    assert set(predictions.y) <= set(classes) == set(predictions.columns[3:])
