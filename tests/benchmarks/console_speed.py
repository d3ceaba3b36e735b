"""The console's speed, seen from the far side of a pseudo-terminal. Run it on a quiet machine."""

import argparse
import fcntl
import os
import pty
import select
import shutil
import statistics
import struct
import sys
import tempfile
import termios
import time
from contextlib import suppress
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent))
from support.commands import MPCONSOLE, document

BARE_APP = """
from textual.app import App
from textual.widgets import Static

class Bare(App):
    def compose(self):
        yield Static("first frame")

Bare().run()
"""
FLOOD = """
import sys, time
lines, rate = int(sys.argv[1]), int(sys.argv[2])
def emit(first, count):
    numbers = range(first, first + count)
    sys.stdout.write("".join(f"step {n} | Metal | INFO | compiled kernel {n % 97} in 3 ms\\n" for n in numbers))
emit(0, lines)
began, sent = time.monotonic(), 0
while True:
    time.sleep(0.02)
    due = int((time.monotonic() - began) * rate) - sent
    emit(lines + sent, due)
    sent += due
"""  # noqa: E501
PAGE_UP = "\x1b[5~"


class Terminal:
    def __init__(self, command, size):
        self._ours, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", size[1], size[0], 0, 0))
        env = os.environ | {"TERM": "xterm-256color", "LC_ALL": "C.UTF-8"}
        self._sent_at, self._last_read = time.perf_counter(), b""
        self.process = psutil.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=env)
        os.close(theirs)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(psutil.NoSuchProcess, OSError):
            self.process.kill()
            self.process.wait()
            os.close(self._ours)

    def hang_up(self):
        """Milliseconds until the process has gone. It gets no SIGHUP."""
        began = time.perf_counter()
        os.close(self._ours)
        self.process.wait(60)
        return (time.perf_counter() - began) * 1000

    def press(self, key):
        self._sent_at, self._last_read = time.perf_counter(), b""
        os.write(self._ours, key.encode())
        return self

    def until(self, text):
        """Milliseconds from the last key, or the launch, until `text` is painted."""
        seen = self._last_read
        while text.encode() not in seen:
            if not select.select([self._ours], [], [], 60)[0]:
                raise TimeoutError(f"{text!r} was never painted")
            seen = seen[-100:] + os.read(self._ours, 1 << 16)
        self._last_read = seen
        return (time.perf_counter() - self._sent_at) * 1000

    def drain(self, seconds):
        """The bytes that arrive in this time."""
        count, deadline = 0, time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            if select.select([self._ours], [], [], left)[0]:
                count += len(os.read(self._ours, 1 << 16))
        return count

    def timed(self, steps, rounds):
        times = []
        for turn in range(rounds):
            for key, painted in steps:
                times.append(self.press(key).until(painted))
                self.drain(0.08 + turn % 7 * 0.01)  # out of step with the console's own clock
        return times

    @property
    def peak_megabytes(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def spread(times):
    p95 = statistics.quantiles(times, n=20, method="inclusive")[-1]
    return f"median {statistics.median(times):.0f} ms, p95 {p95:.0f} ms, worst {max(times):.0f} ms"


def first_frame(options):
    launches = []
    for _ in range(options.launches + 1):
        with Terminal([sys.executable, "-c", BARE_APP], options.size) as terminal:
            bare = terminal.until("first frame")
        with Terminal([MPCONSOLE], options.size) as terminal:
            launches.append((bare, terminal.until("mpconsole"), terminal.until("Weights")))
    bare, frame, whole = map(statistics.median, zip(*launches[1:], strict=True))
    yield "first frame of a bare Textual app", f"{bare:.0f} ms"
    yield "first frame: header and tabs", f"{frame:.0f} ms, {frame / bare:.2f} times that"
    yield "the whole Search tab", f"{whole:.0f} ms, {whole / bare:.2f} times that"


def growing_log(options):
    Path("flood.py").write_text(FLOOD)
    command = f"{sys.executable} flood.py {{lines}} {options.rate}"
    run = document("tune", "--command", command, "--grid", f"lines={options.lines}", "--detach")
    try:
        log = Path(run["folder"], "logs", "0001.log")
        while not log.exists() or log.read_bytes().count(b"\n") < options.lines:
            time.sleep(0.5)
        with Terminal([MPCONSOLE], options.size) as terminal:
            terminal.until("following")
            terminal.press("l").until("0001.log")
            terminal.drain(1)
            times = terminal.timed([(PAGE_UP, "paused"), ("G", "following")], options.keys // 2)
            what = f"log of {options.lines:,} lines, growing by {options.rate:,} a second"
            yield f"key to paint, {what}", spread(times)
            yield "peak memory with that log", f"{terminal.peak_megabytes:.0f} MB"
    finally:
        document("cancel", run["run"])
        shutil.rmtree(run["folder"])


def replayed(shapes):
    rows = (f"{m},{block},{1 + m % 13 / block}" for m in range(shapes) for block in (32, 64))
    Path("timings.csv").write_text("\n".join(["m,BLOCK_M,ms", *rows]))
    return document("tune", "--replay", "timings.csv", "--strategy", "exhaustive")


def table_keys(terminal, rows, options):
    last, first = f" {rows:,}/{rows:,}", f" 1/{rows:,}"
    moves = terminal.timed([("G", last), ("g", first)], options.keys // 4)
    sorts = terminal.timed([("O", "▼"), ("O", "▲")], 3)
    terminal.press("/").drain(0.5)
    return f"move: {spread(moves)}; sort: worst {max(sorts):.0f} ms; " + (
        f"first filter: {terminal.press('7').until('/7'):.0f} ms"
    )


def long_table(options):
    run = replayed(options.rows)
    with Terminal([MPCONSOLE], options.size) as terminal:
        terminal.until("Weights")
        shown, opened = terminal.press("2").until("Shapes"), terminal.until(f"/{options.rows:,}")
        terminal.drain(1)
        terminal.press("g").drain(0.5)
        keys = table_keys(terminal, options.rows, options)
        loading = f"tab in {shown:.0f} ms, rows in {opened:.0f} ms"
        yield f"table of {options.rows:,} shapes", f"{loading}; {keys}"
    with Terminal([MPCONSOLE], options.size) as terminal:
        terminal.until("Weights")
        terminal.drain(1)
        terminal.press("2").until("Shapes")
        times = terminal.timed([("1", "Weights"), ("2", "Shapes")], 8)
        yield "changing tabs while that table is read", spread(times)
    shutil.rmtree(run["folder"])


def many_runs(options):
    folder = Path(replayed(20)["folder"])
    for number in range(1, options.runs):
        shutil.copytree(folder, folder.with_name(str(int(folder.name) + number)))
    with Terminal([MPCONSOLE], options.size) as terminal:
        terminal.until("Weights")
        first, whole = terminal.press("4").until("done"), terminal.until(f"/{options.runs:,}")
        terminal.drain(1)
        keys = table_keys(terminal, options.runs, options)
        loading = f"first rows in {first:.0f} ms, all in {whole:.0f} ms"
        yield f"{options.runs:,} stored runs", f"{loading}; {keys}"


def idle(options):
    with Terminal([MPCONSOLE], options.size) as terminal:
        terminal.until("Weights")
        for key, tab in (("2", "Autotune"), ("4", "Runs")):
            terminal.press(key).drain(4)
            before = sum(terminal.process.cpu_times()[:4])
            sent = terminal.drain(options.idle)
            share = (sum(terminal.process.cpu_times()[:4]) - before) / options.idle
            yield f"idle for {options.idle} s, {tab} tab", f"{share:.2%} CPU, {sent} bytes sent"


def lost_terminal(options):
    with Terminal([MPCONSOLE], options.size) as terminal:
        terminal.until("Weights")
        yield "exit once the terminal is gone", f"{terminal.hang_up():.0f} ms"


def main():
    every = (first_frame, growing_log, long_table, many_runs, idle, lost_terminal)
    parts = {part.__name__: part for part in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--size", type=int, nargs=2, default=(160, 48))
    defaults = {"launches": 9, "lines": 1_000_000, "rate": 20_000, "keys": 100, "rows": 10_000}
    for name, default in (defaults | {"runs": 1000, "idle": 10}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ.update(
            MPCONSOLE_HOME=f"{folder}/home",
            MPCONSOLE_LOCKS=f"{folder}/locks",
            XDG_CONFIG_HOME=folder,
        )
        # As installed, modules have their bytecode: the first, uncounted launch writes it.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        print("| what | result |\n| --- | --- |")
        for name in options.only:
            for what, result in parts[name](options):
                print(f"| {what} | {result} |", flush=True)


if __name__ == "__main__":
    main()
