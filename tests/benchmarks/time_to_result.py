"""Time to a first result and to a second threshold, beside the old method or an earlier commit.

All start from a downloaded model and nothing else, read the default text, and keep 0.9 of the
baseline's TOP1 p5. Trials are emulated. Run it on a quiet machine, and before rounding_quality.py,
which then reuses the old method's scores.
"""

import shutil
from pathlib import Path

import old_method
import plain_model
import side_by_side
from side_by_side import Finished, mpconsole, print_heading, print_row, time_left_figures, timed


def main():
    parser = side_by_side.parser(__doc__)
    parser.add_argument("--second", type=float, default=0.85, help="the rerun's --relative")
    parser.add_argument("--earlier", type=Path, help="a checkout, to run in the old method's place")
    options = parser.parse_args()
    model, work = options.model, side_by_side.work_folder(options)
    home = work / "cold-home"
    shutil.rmtree(home, ignore_errors=True)
    text = plain_model.splits(model).measured[-32:].tokens
    reference = list(plain_model.log_probabilities(plain_model.load(model), text))

    def report(label, run):
        network, share, _ = plain_model.load_on_device(model, run.document["config"])
        kl = plain_model.window_kl(reference, network, text).mean()
        cost = (f"{run.seconds:.1f}", run.document["trials"], f"{run.peak_bytes / 2**30:.2f}")
        print_row(label, *cost, f"{share:.1%}", f"{kl:.4f}")
        return share

    print(f"{model}\n")
    print_heading("method", "seconds", "trials", "peak GiB", "lowered", "KL")
    first = mpconsole(home, "search", "--model", model)
    report("mpconsole, first result", first)
    waiting = time_left_figures(first)
    second = mpconsole(home, "rerun", "last", "--set", f"relative={options.second}")
    report(f"mpconsole, rerun at {options.second}", second)

    if options.earlier:
        shutil.rmtree(home)
        earlier = mpconsole(home, "search", "--model", model, tree=options.earlier.absolute())
        report("the earlier commit, first result", earlier)
        print(f"\nOurs takes {first.seconds / earlier.seconds:.2f} of its time; {waiting}.")
        return

    scoring = timed(old_method.command("score", model, work / "old"))
    search = timed(old_method.command("search", model, work / "old"))
    peak = max(scoring.peak_bytes, search.peak_bytes)
    old = Finished(search.document, scoring.seconds + search.seconds, peak)
    share = report(f"old, first result ({scoring.seconds:.0f} s of it scoring)", old)
    if share:  # the two stop at different shares, and KL grows with the share
        same = mpconsole(home, "search", "--model", model, "--share", share)
        report("mpconsole, at the old method's share", same)
    print(
        f"\nThe first result comes {old.seconds / first.seconds:.1f} times sooner, "
        f"and the second takes {second.seconds / first.seconds:.2f} of the first's time."
    )


if __name__ == "__main__":
    main()
