about: tt-xla with permute-matmul fusion on, as it is by default
extends: tt-xla
block_axis: input
