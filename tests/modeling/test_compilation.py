"""`verify_compilation` converts compiler failures to UnsupportedError."""

import pytest

from bench.config.modes import MODES
from bench.errors import UnsupportedError
from bench.modeling.optimization import verify_compilation


@pytest.mark.parametrize("system", ["Linux", "Windows"])
def test_missing_compiler_error_has_install_hint(system):
    from torch._inductor.cpp_builder import check_compiler_exist_windows
    from torch._inductor.exc import InvalidCxxCompiler

    with pytest.raises(UnsupportedError, match="install a C"), verify_compilation(MODES["compile"]):
        if system == "Windows":
            check_compiler_exist_windows("absent-cl")
        raise InvalidCxxCompiler


def test_reduce_overhead_without_cuda_graph_is_unsupported():
    from torch._dynamo.utils import counters
    from torch._inductor.cudagraph_utils import log_cudagraph_skip_and_bump_counter

    with pytest.raises(UnsupportedError, match="uses no CUDA graph"), verify_compilation(MODES["reduce-overhead"]):
        counters["stats"]["unique_graphs"] += 1
        log_cudagraph_skip_and_bump_counter("skipping cudagraphs due to mutated inputs")
