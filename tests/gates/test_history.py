from types import SimpleNamespace

import pandas as pd
import pytest

from projects import LAYERS_TEMPLATE, commit_all, create_project, run_cli

pytestmark = pytest.mark.integration
OPTIONS = ["--models=net.py:build", "--dataset=digits", "--phases=inference", "--device=cpu", "--threshold=50%"]
# The `time.sleep` argument in each commit after the base commit, which has 0.002.
DELAY_BY_COMMIT = {"unchanged": 0.002, "slowdown": 0.02, "broken": "1 / 0", "repaired": 0.02, "speedup": 0.002}


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """The result of `history` for DELAY_BY_COMMIT, in batches of two commits."""
    directory = tmp_path_factory.mktemp("history")
    output_directory = directory / "output"
    commit_ids = {}
    with create_project(directory) as project, pytest.MonkeyPatch.context() as patch:
        patch.setattr("bench.gates.history._COMMITS_PER_BATCH", 2)
        for name, delay in DELAY_BY_COMMIT.items():
            (project / "layers.py").write_text(LAYERS_TEMPLATE.format(delay))
            commit_ids[name] = commit_all(project, f"=<b>Delay {delay}</b>")
        status, output = run_cli("history", "HEAD~5..", *OPTIONS, "--time-budget=0.8", "--out", output_directory)
    return SimpleNamespace(
        commit_ids=commit_ids,
        status=status,
        output=output,
        table=pd.read_csv(output_directory / "history.csv", dtype={"commit": str}).set_index("commit"),
        html=(output_directory / "history.html").read_text(encoding="utf-8"),
    )


@pytest.mark.slow
class TestHistory:
    def test_regression_sets_exit_status(self, history):
        assert history.status == 1

    def test_change_points_are_found_across_batches(self, history):
        assert "Speed or size changed at {slowdown}, {speedup}.".format(**history.commit_ids) in history.output

    def test_broken_commit_is_reported(self, history):
        assert f"net at {history.commit_ids['broken']}: failed" in history.output

    def test_speedup_is_relative_to_base_commit(self, history):
        commit_ids = [history.commit_ids[name] for name in ("unchanged", "slowdown", "repaired", "speedup")]
        assert (history.table.speedup[commit_ids] < 0.5).tolist() == [False, True, True, False]

    def test_step_speedup_skips_broken_commit(self, history):
        assert 0.7 < history.table.step[history.commit_ids["repaired"]] < 1.4

    def test_csv_escapes_formula_in_subject(self, history):
        assert not history.table.subject[history.commit_ids["unchanged"]].startswith("=")

    def test_report_has_chart(self, history):
        assert "<svg viewBox" in history.html

    def test_report_escapes_html_in_subject(self, history):
        assert "&lt;b&gt;Delay 0.02" in history.html
        assert "<b>Delay" not in history.html


@pytest.mark.parametrize(
    "commit_range,expected_message",
    [("HEAD", "not a commit range"), ("HEAD..HEAD~1", "older commit first"), ("absent..", "Fetch that commit")],
)
def test_invalid_range_is_rejected_without_output(project, tmp_path, commit_range, expected_message):
    commit_all(project)
    status, output = run_cli("history", commit_range, *OPTIONS, "--out", tmp_path / "history")
    assert status == 2
    assert expected_message in output
    assert not (tmp_path / "history").exists()


def test_output_directory_with_unrelated_files_is_rejected(project):
    status, output = run_cli("history", "HEAD..", *OPTIONS, "--out", project)
    assert status == 2
    assert "not history outputs" in output
