"""Utilities that copy a shared run and that validate options without executing a run."""

import shutil

import bench
from bench.config.parsing import parse_options
from bench.runner.planning import plan_run


def copy_run(source_run, tmp_path):
    """Return a copy of `source_run` in `tmp_path / "run"`, which a test may resume or modify."""
    return bench.load(shutil.copytree(source_run.folder, tmp_path / "run"))


def create_plan(models="linear", **options):
    """Return the plan of a run, with the defaults of the `run` fixture.

    Planning starts a worker only after `options` have passed validation, and never with `in_process_model_stats`.
    """
    defaults = {"dataset": "digits", "measure": "accuracy", "device": "cpu"}
    return plan_run(parse_options(models=models, **defaults | options), print)
