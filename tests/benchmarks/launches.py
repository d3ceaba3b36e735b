"""What rounding one large matrix asks of a GPU, counted on the pretend CUDA device.

    python tests/benchmarks/launches.py [--formats nvfp4 ...] [--shape 14336 4096]

Triton's interpreter would take hours at this size. So each launch of the kernel is counted, and
plain rounding stands in for its result, which changes no count.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from side_by_side import print_heading, print_row

sys.path.insert(0, str(Path(__file__).parent.parent))
from support.pretend_cuda import pretend_process

AXES = {"bfloat4_b": "output", "nvfp4": "input", "int4_g128": "input"}
TOKENS = 256


def count(name, shape):
    import torch

    from mpconsole.backends.model import settling
    from mpconsole.backends.model.matrices import runs
    from mpconsole.core.measure.memory import CURVATURE_SLAB
    from support.pretend_cuda import device, work

    def stand_in(wanted, scales, upper, lower, elements):
        device.Gpu.current.launches["settle_tile"] += 1
        with device._disable_current_modes():
            return device.OnCuda(elements.nearest(wanted.held / scales.held) * scales.held)

    settling.in_one_launch, settling._kernel_works = stand_in, lambda _: True
    outputs, inputs = shape
    tensors = torch.randn(shape), torch.randn(TOKENS, inputs), torch.randn(TOKENS, outputs)
    slabs = [slab.stop - slab.start for slab in runs(slice(0, outputs), CURVATURE_SLAB)]
    counted = work.round_matrix(tensors, slabs, name, AXES[name])
    return counted.launches.total(), counted.syncs.total()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=AXES, default=list(AXES))
    parser.add_argument("--shape", type=int, nargs=2, default=(14336, 4096))
    options = parser.parse_args()
    print_heading("format", "launches", "syncs")
    with tempfile.TemporaryDirectory() as folder, pretend_process(folder) as process:
        for name in options.formats:
            launches, syncs = process.submit(count, name, tuple(options.shape)).result()
            print_row(name, f"{launches:,}", syncs)


if __name__ == "__main__":
    main()
