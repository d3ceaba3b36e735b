extends: vllm
about: vLLM; NVFP4 weights, with bf16 activations
high: HiFi4+fp32 # vLLM has no FP8 experts with bf16 activations
low: HiFi4+fp32:w=nvfp4 # the scheme NVFP4A16
packs: true
