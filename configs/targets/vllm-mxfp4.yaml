extends: vllm
about: vLLM; MXFP4 weights, with bf16 activations
high: HiFi4+fp32 # vLLM has no FP8 experts with bf16 activations
low: HiFi4+fp32:w=mxfp4 # the scheme MXFP4A16
packs: true
