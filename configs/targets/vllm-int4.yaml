extends: vllm
about: vLLM; INT4 weights in groups of 128
high: HiFi4+fp32 # vLLM has no FP8 experts with bf16 activations
low: HiFi4+fp32:w=int4 # the scheme W4A16
packs: true
