"""The pytest plugin. Every pytest run in the environment loads this module, so expensive imports are deferred."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from bench.gates.fixture import Gate


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("mlp-cnn-bench")
    group.addoption("--gate-base", metavar="COMMIT", help="The commit that gates compare a model with.")
    group.addoption("--gate-strict", action="store_true", help="Fail a gate that is inconclusive due to timing noise.")


@pytest.fixture
def gate(benchmark: Any, request: pytest.FixtureRequest) -> "Gate":
    """Fail the test on a slowdown. Use `gate(call, against=reference)` or `gate.model(build, base="main")`."""
    from bench.workers.startup import start_fork_server

    start_fork_server()  # Overlap the fork server's imports with the import below.
    from bench.gates.fixture import Gate

    return Gate(benchmark, request)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    yield
    # Identify the fixture by its module, because a project may define its own fixture named `gate`.
    uses_gate_fixture = type(getattr(item, "funcargs", {}).get("gate")).__module__ == "bench.gates.fixture"
    if uses_gate_fixture and "gate" not in dict(item.user_properties):
        pytest.fail("The gate compared nothing: the test never called the `gate` fixture.", pytrace=False)


def pytest_terminal_summary(terminalreporter: Any) -> None:
    reports = [report for outcome in ("passed", "failed") for report in terminalreporter.getreports(outcome)]
    lines = []
    for report in reports:
        properties = getattr(report, "user_properties", [])
        lines += [f"{report.nodeid} {text}" for name, text in properties if name == "gate"]
    if lines:
        terminalreporter.section("gates")
        terminalreporter.write_line("\n".join(lines))
