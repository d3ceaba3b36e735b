version: 1
about: MLPs in NVFP4, attention in FP8, for vLLM
default: HiFi4+fp32:w=fp8_row:a=fp8_row
rules:
  - {match: "*.mlp.*", precision: "HiFi4+fp32:w=nvfp4:a=nvfp4"}
