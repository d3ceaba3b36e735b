"""A benchmark of a user's own, in JAX: a square product."""

import statistics
import time

import jax


def matmul(size, dtype, num_runs=5, warmup_tries=1, trace_dir=None):
    left, right = jax.random.normal(jax.random.key(0), (2, size, size)).astype(dtype)
    product = jax.jit(lambda a, b: a @ b)

    def milliseconds():
        start = time.perf_counter()
        product(left, right).block_until_ready()
        return (time.perf_counter() - start) * 1e3

    times = [milliseconds() for _ in range(warmup_tries + num_runs)][warmup_tries:]
    if trace_dir:
        with jax.profiler.trace(trace_dir):
            milliseconds()
    return {"times_ms": times}


def matmul_calculate_metrics(size, dtype, times_ms, xla_output):
    median = statistics.median(times_ms)
    metadata = {"dtype": dtype, "itemsize": dtype.dtype.itemsize, "xla_output": xla_output}
    return metadata, {"time_ms_p50": median, "tflops_per_sec": 2 * size**3 / median / 1e9}
