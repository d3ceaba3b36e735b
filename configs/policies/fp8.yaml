version: 1
about: FP8 weights and activations with a scale a row, for vLLM
default: HiFi4+fp32:w=fp8_row:a=fp8_row
