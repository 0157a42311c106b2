"""Read and write the results of a run: results.json, and a journal of the records added since it was last written."""

import json
import shutil
from pathlib import Path

from bench.errors import BadInputError, format_error
from bench.storage.migrations import FORMAT_VERSION, migrate_document
from bench.storage.records import BenchmarkResult, ProfileRecord, Results, SearchTrialRecord, TrialOutcome, TrialRecord
from bench.storage.run_directory import (
    JOURNAL_DIRECTORY,
    RESULTS_FILE,
    RESUME_DIRECTORY,
    get_resume_path,
    resolve_run_directory,
    write_atomically,
)
from bench.storage.serialization import from_dict, to_dict, to_json

# Each section is a list in the file and a dict keyed by name in memory.
_SECTIONS = ("datasets", "sizes", "cases", "trials", "profiles", "searches", "search_trials")


def read_results(run: Path | str) -> Results:
    """Return the results of `run`, including the journal records of an unfinished run."""
    run_directory = resolve_run_directory(run)
    path = run_directory / RESULTS_FILE
    if not path.is_file():
        raise BadInputError(
            f"{run_directory} is not a run: it has no {RESULTS_FILE}. Pass the output directory of `run`."
        )
    try:
        document = json.loads(path.read_bytes())
        version = document.pop("format_version")
        if version > FORMAT_VERSION:
            raise BadInputError(
                f"{path} has format version {version}; this release reads up to version {FORMAT_VERSION}. "
                "Upgrade mlp-cnn-bench."
            )
        for section in _SECTIONS:
            document[section] = {record["name"]: record for record in document.get(section, [])}
        for journal_path in sorted((run_directory / JOURNAL_DIRECTORY).glob("*.json")):
            section, record = json.loads(journal_path.read_bytes())
            document[section][record["name"]] = record
        migrate_document(document, version)
        return from_dict(Results, document)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise BadInputError(
            f"The run in {run_directory} is corrupt ({format_error(error)}); expected {RESULTS_FILE} and "
            f"{JOURNAL_DIRECTORY}/*.json to be readable JSON of format version {FORMAT_VERSION} or earlier. "
            "Restore it, or rerun with another --out."
        ) from error


def write_results(run_directory: Path, results: Results) -> None:
    document = {"format_version": FORMAT_VERSION, **to_dict(results)}
    for section in _SECTIONS:
        document[section] = list(document[section].values())
    write_atomically(run_directory / RESULTS_FILE, to_json(document) + "\n")


class RunStore:
    """A locked run directory and its results."""

    def __init__(self, directory: Path, results: Results) -> None:
        self.directory = directory
        self.results = results

    def add_benchmark(self, record: BenchmarkResult) -> None:
        self._write_journal_entry("cases", record)
        self.results.cases[record.name] = record

    def add_profile(self, record: ProfileRecord) -> None:
        self._write_journal_entry("profiles", record)
        self.results.profiles[record.name] = record

    def add_trial(self, record: TrialRecord) -> None:
        self._write_journal_entry("trials", record)
        self.results.trials[record.name] = record
        if record.is_finished:
            get_resume_path(self.directory, record.name).unlink(missing_ok=True)

    def add_search_trial(self, record: SearchTrialRecord) -> None:
        self._write_journal_entry("search_trials", record)
        self.results.search_trials[record.name] = record
        get_resume_path(self.directory, record.name).unlink(missing_ok=True)

    def _write_journal_entry(self, section: str, record: BenchmarkResult | ProfileRecord | TrialOutcome) -> None:
        """Write `record` to a separate file, so that the cost per record is independent of the sweep size."""
        write_atomically(
            self.directory / JOURNAL_DIRECTORY / f"{record.name}.json", to_json([section, to_dict(record)])
        )

    def save(self) -> None:
        write_results(self.directory, self.results)
        shutil.rmtree(self.directory / JOURNAL_DIRECTORY, ignore_errors=True)
        resume_directory = self.directory / RESUME_DIRECTORY
        if resume_directory.is_dir() and not any(resume_directory.iterdir()):
            resume_directory.rmdir()
