# The words by which the times and rates among a user's own results are known, in any spelling:
# `step_time_ms_p50`, `stepTimeMs` and `Step time (ms)` have the same ones.

milliseconds: # in each unit
  1.0e-6: [ns, nsec, nsecs, nanos, nanosecond, nanoseconds]
  1.0e-3: [us, μs, usec, usecs, micros, microsecond, microseconds]
  1: [ms, msec, msecs, millis, millisecond, milliseconds]
  1000: [s, sec, secs, second, seconds]
  60000: [mins, minute, minutes]
  3600000: [hr, hrs, hour, hours]

times: [time, times, timing, timings, latency, latencies, elapsed, duration, durations, runtime,
  runtimes, walltime, wallclock, took, dt, ttft, tpot, itl, cycles]

rates: [throughput, bandwidth, bw, busbw, algbw, speed, fps, qps, tps, rps, ips, mbps, gbps,
  gflops, tflops]

# Before a second, as in `tokens_s`, these make a rate.
amounts: [b, kb, mb, gb, tb, kib, mib, gib, byte, bytes, mbyte, mbytes, gbyte, gbytes, gbit, flop,
  flops, gflop, tflop, ops, tok, toks, tokens, samples, img, images, frames, it, iters,
  iterations, steps, items, rows, req, requests, queries]

# A name with one of these is no measurement of speed.
others: [timestamp, timeout, deadline, budget, limit, target, peak, theoretical, unit, units, pct,
  percent, ratio, share, fraction, speedup, efficiency, utilization, utilisation]

# With nothing but a word for time, as in `start_time`, these name a moment.
moments: [start, started, begin, end, ended, stop, finish, finished, current, unix]

statistics: # beside percentiles, such as p90
  p50: [median, med]
  mean: [mean, avg, average]
  min: [min, minimum, best, fastest]
  max: [max, maximum, worst, slowest]
  deviation: [std, stdev, stddev, sd, deviation]
  other: [var, variance, sem, stderr, err, error, iqr, mad, cv, ci, jitter, count, num, n]

# These say nothing of what was timed.
fillers: [list, samples, values, value, all, in]
