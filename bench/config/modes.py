"""Execution modes: the precision of a step and how it is executed.

Other modules test the attributes of a mode, never its name.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Mode:
    name: str
    amp: bool = False
    compiler: str | None = None  # The `mode` argument of torch.compile.
    compiler_uses_cuda_graphs: bool = False  # On a GPU, torch.compile records its own CUDA graphs.
    graph: bool = False  # The whole step is replayed as one CUDA graph.
    needs_cuda: bool = False
    # Use Winograd convolutions, which need fewer multiplications, on small feature maps.
    winograd: bool = False
    is_reference: bool = False  # Disable channels-last and fused optimizers, and gather batches on the host.

    @property
    def eager(self) -> "Mode":
        """The mode with the same precision, but without compilation or CUDA graph capture."""
        if self.winograd:
            return self
        return AMP if self.amp else FP32

    @property
    def with_amp(self) -> "Mode":
        return AMP if self == FP32 else replace(self, name=f"amp+{self.name}", amp=True)

    @property
    def warmup_call_count(self) -> int:
        """The number of calls needed to reach steady state.

        The CUDA graphs of torch.compile need three: warmup, recording and the first replay.
        """
        return 3 if self.compiler_uses_cuda_graphs else 1


FP32 = Mode("fp32")
AMP = Mode("amp", amp=True)
COMPILE = Mode("compile", compiler="default")
GRAPH = Mode("graph", graph=True, needs_cuda=True)
# Never combined with AMP, because the Winograd transforms amplify rounding errors.
WINOGRAD = Mode("winograd", winograd=True)
# The eager reference implementation. Optimized modes are verified against it, and trials fall back to it.
REFERENCE_MODE = Mode("fp32", is_reference=True)

_FP32_MODES = (
    FP32,
    COMPILE,
    GRAPH,
    Mode("reduce-overhead", compiler="reduce-overhead", compiler_uses_cuda_graphs=True, needs_cuda=True),
    Mode("max-autotune", compiler="max-autotune", compiler_uses_cuda_graphs=True),
)
MODES = {mode.name: mode for base in _FP32_MODES for mode in (base, base.with_amp)} | {WINOGRAD.name: WINOGRAD}
