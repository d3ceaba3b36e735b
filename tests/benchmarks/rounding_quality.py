"""KL of `mpconsole search --round`'s exported files, against the old method's, on unseen texts.

Both methods learn from the default text alone. Figures are emulated: float32 on a CPU, with the
device's cast applied to the weights.
"""

import math
from itertools import pairwise
from pathlib import Path

import old_method
import plain_model
import side_by_side
from side_by_side import print_heading, print_row


def share_at(kl, points):
    """Where the (share, KL) points reach `kl`, with log KL taken as linear between them.

    Comes with a word to put before it, for when `kl` lies beyond them all.
    """
    for (share, below), (next_share, above) in pairwise(sorted(points)):
        if below <= kl < above:
            part = math.log(kl / below) / math.log(above / below)
            return "", share + (next_share - share) * part
    return ("at least ", max(points)[0]) if kl >= max(points)[1] else ("under ", min(points)[0])


def main():
    parser = side_by_side.parser(__doc__)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--old-share", type=float, default=0.38)
    parser.add_argument("--shares", type=float, nargs="+", default=[0.38, 0.57, 0.76, 0.9])
    parser.add_argument("--windows", type=int, default=32, help="measured in each text")
    options = parser.parse_args()
    model, work = options.model, side_by_side.work_folder(options)

    if not (work / "old" / "scores.json").exists():
        side_by_side.timed(old_method.command("score", model, work / "old"))
    unrounded = plain_model.load(model)
    texts = [
        plain_model.splits(model, text, windows=options.windows).measured[: options.windows]
        for text in options.texts
    ]
    references = [list(plain_model.log_probabilities(unrounded, text.tokens)) for text in texts]
    del unrounded

    def measure(method, checkpoint, config, run=None):
        network, share, unchanged = plain_model.load_on_device(checkpoint, config)
        assert unchanged or run is None, "the device's cast changed a rounded weight"
        each = [
            plain_model.window_kl(reference, network, text.tokens)
            for reference, text in zip(references, texts, strict=True)
        ]
        cells = [f"{kl.mean():.4f} ± {kl.std() / math.sqrt(len(kl)):.4f}" for kl in each]
        cost = (f"{run.seconds:.0f}", f"{run.peak_bytes / 2**30:.2f}") if run else ("", "")
        print_row(method, f"{share:.1%}", *cells, *cost)
        return share, [kl.mean().item() for kl in each]

    print(f"{model}: KL in nats, with its standard error over {options.windows} windows\n")
    print_heading("method", "lowered", *(t.stem for t in options.texts), "seconds", "peak GiB")
    lowered = old_method.nearest_share(work / "old", options.old_share)
    config = old_method.write_config(work / "old" / "at-share.json", lowered)
    old_share, old_kls = measure("old", model, config)
    ours = []
    for share in options.shares:
        search = ["search", "--model", model, "--share", share, "--round", "--effort", "quick"]
        run = side_by_side.mpconsole(work / "home", *search)
        ours.append(measure("`--round`", run.document["checkpoint"], run.document["config"], run))

    print()
    print_heading("text", f"lowered at the KL of the old {old_share:.1%}", "times")
    for index, text in enumerate(options.texts):
        bound, equal = share_at(old_kls[index], [(share, kls[index]) for share, kls in ours])
        print_row(text.stem, f"{bound}{equal:.1%}", f"{bound}{equal / old_share:.2f}")


if __name__ == "__main__":
    main()
