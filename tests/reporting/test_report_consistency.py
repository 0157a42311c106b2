"""Property tests: the values in a report are consistent with each other and with the stored records."""

import contextlib
import html
import io
import re
import statistics
from decimal import Decimal

import pytest
from hypothesis import given, settings

from bench.cli.terminal import print_run
from bench.config.specs import Phase
from bench.reporting.formatting import format_mode_label
from bench.reporting.overview import ReportData
from bench.reporting.page import render_page
from bench.reporting.speed import build_speed_table
from bench.reporting.summary import build_summary
from synthetic_runs import SyntheticRunSpec, report_runs, run_specs, skip_chart_rendering

NUMBER = r"-?\d[\d,]*\.?\d*"
HEADLINE_MARGIN_PATTERN = rf" by ({NUMBER})[^:(]*: \D+({NUMBER}%?) against ({NUMBER}%?)\."
WIN_LOWER_BOUND_PATTERN = rf"beats[^:]*? by [^(:]*\(95% interval ({NUMBER})"
TIE_LOWER_BOUND_PATTERN = rf"differ[^:]*? by [^(:]*\(95% interval ({NUMBER})"
PERCENT_INTERVAL_PATTERN = rf"({NUMBER})% to ({NUMBER})%"
POINTS_INTERVAL_PATTERN = rf"points \(95% interval ({NUMBER}) to ({NUMBER})"
LATENCY_PATTERN = r"(\S+) ms [^.]*? batch (\S+), and reaches (\S+) samples/s\."
UNSUPPORTED_AMP_REASON = "no native half precision"
SPEEDUP_COLUMN = "Speedup over fp32"
INFERENCE_COLUMN = "Inference samples/s"
more_examples = settings(max_examples=60)


@pytest.fixture(scope="module", autouse=True)
def few_sign_flip_resamples():
    """Reduce the resample count, which dominates the rendering time. No property depends on a p-value's precision."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bench.analysis.stats._SIGN_FLIP_RESAMPLES", 499)
        yield


def parse_number(text):
    """Return the first number in `text`."""
    return float(re.search(NUMBER, text)[0].replace(",", ""))


def get_rows(table):
    return [dict(zip(table.columns, row, strict=True)) for row in table.rows] if table else []


def render_page_text(runs):
    with skip_chart_rendering():
        body = render_page(runs).partition("<main>")[2].partition("<script>")[0]
    return html.unescape(re.sub(r"<[^>]*>", " ", body.replace("</p>", "\n")))


def render_terminal_text(run):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        print_run(run)
    return output.getvalue()


def group_speed_rows(report_data, phase):
    """Return the rows of the speed table, keyed by (model label, batch size) and then by mode."""
    grouped_rows = {}
    for row in get_rows(build_speed_table(report_data.timings, phase)):
        label, _, mode = row["Model and mode"].text.rpartition(", ")
        grouped_rows.setdefault((label, parse_number(row["Model and mode"].detail)), {})[mode] = row
    return grouped_rows


def iter_recommendations(report_data):
    """Yield the text of each recommendation, with the speed table's speedup cells keyed by mode label."""
    recommendation_rows = get_rows(build_summary(report_data).recommendations)
    for phase, column in {Phase.TRAIN: "Training", Phase.INFERENCE: "Inference"}.items():
        speed_rows = group_speed_rows(report_data, phase)
        for row in recommendation_rows:
            rows_by_mode = speed_rows.get((row["Model"].text, 128), {})
            if "fp32" in rows_by_mode and len(rows_by_mode) > 1:
                modes = rows_by_mode.keys() - {"fp32"}
                yield row[column].text, {format_mode_label(mode): rows_by_mode[mode][SPEEDUP_COLUMN] for mode in modes}


def iter_scored_groups(report_data):
    """Yield each trial group that has a score, with its row of the results table."""
    for group, row in zip(report_data.reported_groups, get_rows(report_data.results_table), strict=False):
        if group.trials:
            yield group, row


@pytest.fixture(scope="module")
def example_page_text():
    """The text of three reports: with a clear winner, with a tie, and with only timings."""
    specs = {
        "win": SyntheticRunSpec(2),
        "tie": SyntheticRunSpec(quality=0.6, noise=0),
        "speed": SyntheticRunSpec(seed_count=0),
    }
    return "\n".join(render_page_text([spec.generate_run()]) for spec in specs.values())


@pytest.mark.parametrize(
    "pattern",
    [
        HEADLINE_MARGIN_PATTERN,
        WIN_LOWER_BOUND_PATTERN,
        TIE_LOWER_BOUND_PATTERN,
        PERCENT_INTERVAL_PATTERN,
        POINTS_INTERVAL_PATTERN,
        LATENCY_PATTERN,
        UNSUPPORTED_AMP_REASON,
        SPEEDUP_COLUMN,
        INFERENCE_COLUMN,
    ],
)
def test_pattern_matches_report_text(example_page_text, pattern):
    """A property test would pass vacuously if its pattern no longer matched the report's wording."""
    assert re.search(pattern, example_page_text)


@more_examples
@given(report_runs)
def test_speedup_equals_displayed_throughput_ratio(runs):
    for phase in Phase:
        for rows_by_mode in group_speed_rows(ReportData(runs), phase).values():
            if fp32_row := rows_by_mode.pop("fp32", None):
                for row in rows_by_mode.values():
                    ratio = parse_number(row["Samples/s"].text) / parse_number(fp32_row["Samples/s"].text)
                    assert parse_number(row[SPEEDUP_COLUMN].text) == pytest.approx(ratio, rel=0.01, abs=0.01)


@more_examples
@given(report_runs)
def test_recommendation_matches_speed_table(runs):
    for text, speedup_cells in iter_recommendations(ReportData(runs)):
        mode_label, _, speedup_text = text.partition(": ")
        if speedup_text:
            number = parse_number(speedup_text)
            speedup = number if "x" in speedup_text else 1 + number / 100
            assert speedup == pytest.approx(speedup_cells[mode_label].value, abs=0.05)
            assert parse_number(speedup_cells[mode_label].detail) >= 1
        else:
            assert not any(parse_number(cell.detail) > 1.005 and cell.value > 1.03 for cell in speedup_cells.values())


@more_examples
@given(report_runs)
def test_code_snippet_enables_recommended_modes(runs):
    summary = build_summary(ReportData(runs))
    assert summary.recommendations or not summary.code
    cells = [cell for row in get_rows(summary.recommendations) for name, cell in row.items() if name != "Model"]
    mode_labels = " ".join(cell.text.partition(": ")[0] for cell in cells if ": " in cell.text)
    for optimization, expected_code in {"AMP": "autocast", "compile": "torch.compile", "graph": "CUDAGraph"}.items():
        assert optimization not in mode_labels or expected_code in summary.code


@more_examples
@given(report_runs)
def test_results_table_shows_throughput_of_significant_mode(runs):
    report_data = ReportData(runs)
    speed_rows = group_speed_rows(report_data, Phase.INFERENCE)
    for row in get_rows(report_data.results_table):
        if (cell := row.get(INFERENCE_COLUMN)) and cell.text:
            _, mode, batch_size = cell.detail.split(", ")
            label = re.sub(r" \(learning rate [\d.]+\)|learning rate [\d.]+, ", "", row["Model"].text)
            speed_row = speed_rows[label, parse_number(batch_size)][mode]
            assert speed_row["Samples/s"].text == cell.text
            speedup_cell = speed_row.get(SPEEDUP_COLUMN)
            assert not (speedup_cell and speedup_cell.text) or parse_number(speedup_cell.detail) >= 1


@more_examples
@given(run_specs)
def test_training_time_matches_trials(spec):
    for group, row in iter_scored_groups(ReportData([spec.generate_run()])):
        expected = statistics.fmean(sum(record.train_seconds for record in folds) for folds in group.records_by_seed)
        duration = row["Training time"].text
        assert parse_number(duration) * (60 if "min" in duration else 1) == pytest.approx(expected, rel=0.01)


@more_examples
@given(run_specs)
def test_parameter_count_matches_trials(spec):
    for group, row in iter_scored_groups(ReportData([spec.generate_run()])):
        if group.is_network:
            displayed_counts = set(map(parse_number, row["Parameters"].text.split(" to ")))
            assert displayed_counts <= {record.params for record in group.trials}


@more_examples
@given(run_specs)
def test_latency_throughput_mismatch_is_explained(spec):
    spec.seed_count = 0
    findings = " ".join(build_summary(ReportData([spec.generate_run()])).findings)
    for latency_ms, batch_size, throughput in re.findall(LATENCY_PATTERN, findings):
        implied_throughput = 1000 * parse_number(batch_size) / parse_number(latency_ms)
        is_consistent = parse_number(throughput) == pytest.approx(implied_throughput, rel=0.16)
        assert is_consistent or "one does not follow from the other" in findings


@pytest.fixture(scope="module")
def pages():
    """(runs, page text) pairs for generated reports. Rendering is slow, so all page properties share them."""
    rendered_pages = []

    @settings(max_examples=120)
    @given(report_runs)
    def render_example(runs):
        rendered_pages.append((runs, render_page_text(runs)))

    render_example()
    return rendered_pages


@pytest.fixture(scope="module")
def single_run_pages(pages):
    rendered_pages = [(runs[0], text) for runs, text in pages if len(runs) == 1]
    assert len(rendered_pages) >= 60
    return rendered_pages


@pytest.mark.integration
class TestPageText:
    def test_headline_margin_equals_displayed_score_difference(self, pages):
        for runs, text in pages:
            cell_texts = {cell.text for row in ReportData(runs).results_table.rows for cell in row}
            for margin, *score_texts in re.findall(HEADLINE_MARGIN_PATTERN, text):
                assert set(score_texts) <= cell_texts
                first, second = scores = [Decimal(score.rstrip("%")) for score in score_texts]
                decimals = min(len(str(score).partition(".")[2]) for score in scores)
                assert Decimal(margin) == round(abs(first - second), decimals)

    def test_comparison_wording_matches_interval(self, pages):
        for _, text in pages:
            assert all(parse_number(low) >= 0 for low in re.findall(WIN_LOWER_BOUND_PATTERN, text))
            assert all(parse_number(low) <= 0 for low in re.findall(TIE_LOWER_BOUND_PATTERN, text))

    def test_values_are_finite(self, pages):
        for _, text in pages:
            assert not re.findall(r"\b(?:nan|inf|None)\b", text)

    @pytest.mark.parametrize("pattern,minimum", [(PERCENT_INTERVAL_PATTERN, 0), (POINTS_INTERVAL_PATTERN, -100)])
    def test_interval_bounds_are_in_range(self, pages, pattern, minimum):
        for _, text in pages:
            for low, high in re.findall(pattern, text):
                assert minimum <= parse_number(low) <= parse_number(high) <= 100

    def test_unsupported_reason_is_not_repeated(self, pages):
        for runs, text in pages:
            assert text.count(UNSUPPORTED_AMP_REASON) <= 2 * len(runs)  # In the summary and in the speed section.

    def test_failures_are_reported(self, pages):
        for runs, text in pages:
            assert any(run.failures for run in runs) == ("Could not" in text)

    def test_training_cost_matches_trials(self, single_run_pages):
        for run, text in single_run_pages:
            report_data = ReportData([run])
            timed_models = {
                timing.benchmark.model
                for timing in report_data.timings
                if timing.ok and timing.benchmark.phase is Phase.TRAIN
            }
            for group, _ in iter_scored_groups(report_data):
                if group.is_network:
                    pattern = rf"{re.escape(group.label)} ran 10 epochs of 4,000 samples in (.*?), or about (\S+)(.*)"
                    seconds, throughput, explanation = re.search(pattern, text).groups()
                    assert parse_number(seconds) * parse_number(throughput) == pytest.approx(40_000, rel=0.011)
                    assert "trained only" in explanation
                    assert ("Unlike that step" in explanation) == (group.model in timed_models)


@pytest.mark.integration
class TestTerminalOutput:
    @pytest.fixture(scope="class")
    @classmethod
    def rendered_reports(cls, single_run_pages):
        """(summary, page text, terminal text) for each run."""
        return [
            (build_summary(ReportData([run])), page_text, render_terminal_text(run))
            for run, page_text in single_run_pages
        ]

    def test_lines_fit_100_columns(self, rendered_reports):
        for _, _, terminal_text in rendered_reports:
            assert max(map(len, terminal_text.splitlines())) <= 100

    def test_terminal_and_page_show_same_summary(self, rendered_reports):
        for summary, page_text, terminal_text in rendered_reports:
            unwrapped_text = " ".join(terminal_text.split())
            for sentence in [*summary.findings, *summary.caveats, *summary.failures]:
                assert sentence in unwrapped_text
                assert sentence in page_text

    def test_code_snippet_is_printed_verbatim(self, rendered_reports):
        for summary, _, terminal_text in rendered_reports:
            assert summary.code in terminal_text
