"""How fast, and in how much memory, a saved device log is parsed."""

import argparse
import resource
import tempfile
import time
from pathlib import Path

from mpconsole.core.streams.parser import parse_file

STREAMS = Path(__file__).parent.parent / "cases" / "streams"
CHATTER = b"2026-08-21 10:22:52.101 | \x1b[32mINFO\x1b[0m | compiler:run:545 - pass 17 of 90 done\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    results = b"".join((STREAMS / n).read_bytes() for n in ("top1-tt-xla.log", "triton-3.9.log"))
    print("| log | other lines between results | MB/s | events | peak MB |\n" + "| --- " * 5 + "|")
    sizes = parser.parse_args().megabytes
    for megabytes, between in [*((size, 1000) for size in sizes), (sizes[0], 0)]:
        block = CHATTER * between + results
        with tempfile.NamedTemporaryFile() as log:
            for _ in range(megabytes * 10**6 // len(block)):
                log.write(block)
            log.flush()
            started = time.perf_counter()
            events = sum(1 for _ in parse_file(Path(log.name)))
            speed = log.tell() / 1e6 / (time.perf_counter() - started)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
        print(f"| {megabytes} MB | {between} | {speed:.0f} | {events} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()
