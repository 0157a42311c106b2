"""Utilities that run trials in the test process, where they start quickly and can be patched."""

from dataclasses import replace

from bench.config.parsing import parse_options
from bench.device import CPU
from bench.runner.planning import plan_run
from bench.runner.resuming import build_trial_requests, open_store
from bench.training.trial import run_trial


def make_trial_requests(run_directory, **options):
    plan = plan_run(parse_options(measure="accuracy", device="cpu", **options), print)
    # Force fp32, so that results do not depend on the half-precision support of the CPU.
    trials = tuple(replace(trial, recipe=replace(trial.recipe, mode="fp32")) for trial in plan.trials)
    plan = replace(plan, trials=trials)
    return build_trial_requests(plan, plan.trials, open_store(plan, run_directory))


def train_in_process(request):
    record = run_trial(request, CPU, lambda message: None)
    assert record.status.ok, record.status
    return record


def get_epoch_losses(record):
    return [(epoch.train_loss, epoch.val_loss) for epoch in record.curve]
