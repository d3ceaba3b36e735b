version: 1
about: Every weight in bfp8, the baseline of a Tenstorrent search
default: HiFi2+fp32:w=bfp8
