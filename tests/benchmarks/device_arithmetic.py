"""Is the error of `matmul` the size of that which Tenstorrent's simulator recorded, within 15 %?"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from support.recordings import recorded_matmuls

ALLOWED = 0.15


def ratios(case, **options):
    pairs = zip(case.errors(case.emulated(**options)), case.errors(case.y), strict=True)
    return [ours / theirs for ours, theirs in pairs]


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    cases = [case for case in recorded_matmuls() if case.k >= 256]
    print("Errors in %, on the Gaussian input with bfp8 weights.\n")
    print("| precision | K | K-block | simulator | `matmul` | statistical |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for case in cases:
        if case.precision.dtypes == ("bfloat8_b", "bfloat16") and case.output == "bf16":
            theirs, ours = (
                100 * case.errors(y)[0] for y in (case.y, case.emulated(k_block=case.k_block))
            )
            math = case.precision.short.partition(":")[0]
            drawn = "" if case.precision.fp32 else f"{100 * case.errors(case.modelled())[0]:.2f}"
            print(f"| `{math}` | {case.k} | {case.k_block} | {theirs:.2f} | {ours:.2f} | {drawn} |")
    summed = [case for case in cases if not case.precision.fp32]
    found = [ratio for case in summed for ratio in ratios(case, k_block=case.k_block)]
    print(
        f"\nIn all {len(summed)} cases without fp32, on each input, the error of `matmul` is "
        f"{min(found):.2f} to {max(found):.2f} times the simulator's.\n"
    )
    for number, name in enumerate(("Gaussian", "heavy-tailed")):
        drawn = [c.modelled_over_recorded()[number] for c in summed]
        print(
            f"On the {name} input, that of the statistical model, whose K-block is always 64, is "
            f"{min(drawn):.2f} to {max(drawn):.2f} times.\n"
        )
    for case in summed:
        if case.precision.l1acc:
            figures = " and ".join(f"{ratio:.2f}" for ratio in ratios(case))
            print(f"{case}, with the default K-block in place of its own: {figures} times")
    sys.exit(max(abs(ratio - 1) for ratio in found) > ALLOWED)


if __name__ == "__main__":
    main()
