version: 1
about: bfp8 weights at LoFi, for the most throughput
default: fast
