"""The peak memory that a piece of work takes."""

import tracemalloc
from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile


def peak_bytes(work):
    """The most bytes that tensors made by ``work()`` held at once, on the CPU."""
    with profile(
        activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True
    ) as profiler:
        work()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events), default=0)


def peak_cuda_bytes(work):
    """The same on the CUDA device."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    torch.cuda.synchronize()
    return torch.cuda.max_memory_allocated() - before


def peak_array_bytes(work):
    """The same for NumPy arrays and Python objects, which the profiler does not see."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
