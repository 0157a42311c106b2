import pytest

import bench
from bench.timing.sampling import SamplingBudget


@pytest.fixture(scope="session")
def run_timing(tmp_path_factory):
    """Return a `bench.run` wrapper that times two short replicates in fp32 on `digits`.

    By default it skips the HTML report, the reference workloads and the peak FLOP/s measurement, which take longer
    than a small model. `digits_run` covers them. The patches end with the call, so fixtures of any scope can use it.
    """

    def run_benchmarks(models="linear", *, min_replicates=2, html_report=False, reference_workloads=False, **options):
        defaults = {"dataset": "digits", "device": "cpu", "measure": "speed", "modes": "fp32", "time_budget": 0.01}
        profile_budget = SamplingBudget(total_seconds=0, replicate_seconds=0.2, max_replicates=1)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("bench.timing.sampling.MIN_REPLICATES", min_replicates)
            patch.setattr("bench.timing.sampling.MAX_REPLICATES", 2)
            patch.setattr("bench.timing.layer_profiler._PROFILE_BUDGET", profile_budget)
            if not reference_workloads:
                patch.setattr("bench.timing.matrix._measure_peak_flops", lambda *_: 1e12)
                patch.setattr("bench.timing.engine.REFERENCE_WORKLOADS", {})
            if not html_report:
                patch.setattr("bench.reporting.page.render_page", lambda runs: "")
            return bench.run(models, out=tmp_path_factory.mktemp("run"), quiet=True, **defaults | options)

    return run_benchmarks
