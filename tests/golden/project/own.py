
import os, pathlib, time

def step(n, trace_dir, num_runs=1):
    here = pathlib.Path(__file__).parent
    with open(here / "calls", "a") as calls:
        print(n, file=calls)
    while (here / f"hold-{n}").exists():
        time.sleep(0.02)
    if (here / f"fail-{n}").exists():
        raise ValueError(f"[/no {n}]")
    if (here / f"crash-{n}").exists():
        os.abort()
    if trace_dir:
        pathlib.Path(trace_dir, "trace.txt").write_text(str(n))
    return {"ms": n * (2.0 if (here / f"slow-{n}").exists() else 1.0)}

def step_calculate_metrics(n, ms):
    return {"n": n}, {"time_ms": ms, "tflops_per_sec": 6 / ms}
