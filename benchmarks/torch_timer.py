"""A benchmark target that uses torch.utils.benchmark, for interleaved comparison with this project's timer."""

from dataclasses import dataclass

import torch
from torch.utils import benchmark

from bench.config.specs import BenchmarkSpec, Phase
from bench.registry.lookup import load_model_entry
from bench.timing.targets import TargetRunner
from bench.timing.timer import BlockTiming, BlockWarmup, Timer
from bench.timing.workloads import build_workload

_CALLS_PER_BLOCK = 2


class TorchBenchmarkTimer(Timer):
    def time_block(self, warmup: BlockWarmup) -> BlockTiming:
        """Time one block. `timeit` makes two warmup calls itself, so it measures the steady state of a loop."""
        timer = benchmark.Timer("call()", globals={"call": self.call}, num_threads=torch.get_num_threads())
        seconds = timer.timeit(_CALLS_PER_BLOCK).median
        return BlockTiming(seconds, _CALLS_PER_BLOCK, [seconds])


@dataclass(frozen=True)
class TorchBenchmarkTarget:
    spec: BenchmarkSpec
    has_slow_setup: bool = False

    def create_runner(self, device: torch.device) -> TargetRunner:
        if self.spec.phase is Phase.TRAIN:
            return TargetRunner(TorchBenchmarkTimer(build_workload(self.spec, device).call))
        # Use standard PyTorch inference code with `torch.channels_last`, as in the harness.
        instance_spec = self.spec.model_instance
        model = load_model_entry(instance_spec.model).build(instance_spec.input_shape, instance_spec.num_outputs)
        model.eval().to(memory_format=torch.channels_last)
        images = torch.randn(self.spec.batch_size, *instance_spec.input_shape).contiguous(
            memory_format=torch.channels_last
        )
        return TargetRunner(TorchBenchmarkTimer(torch.no_grad()(lambda: model(images))))
