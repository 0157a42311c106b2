"""The stored outcome of an operation, such as a trial or a benchmark, with its reason."""

from dataclasses import dataclass, field
from enum import StrEnum


class Outcome(StrEnum):
    OK = "ok"
    UNSUPPORTED = "unsupported"
    NOT_MEASURED = "not_measured"
    DIVERGED = "diverged"
    OUT_OF_MEMORY = "out_of_memory"
    CRASHED = "crashed"
    HUNG = "hung"
    FAILED = "failed"


@dataclass(frozen=True)
class Status:
    outcome: Outcome
    reason: str = ""  # The human-readable cause of `outcome`. It is never parsed.
    traceback: str = field(default="", compare=False)

    @property
    def ok(self) -> bool:
        return self.outcome is Outcome.OK

    @property
    def is_failure(self) -> bool:
        """Whether the outcome is a failure. An operation that the hardware does not support is not a failure."""
        return self.outcome not in (Outcome.OK, Outcome.UNSUPPORTED)

    def __str__(self) -> str:
        label = self.outcome.replace("_", " ")
        return f"{label}: {self.reason}" if self.reason else label


OK = Status(Outcome.OK)
KILLED = Status(Outcome.OUT_OF_MEMORY, "most likely, as the system killed the process")
