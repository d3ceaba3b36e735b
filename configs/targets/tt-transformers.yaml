about: tt-metal's LLM library; a config for each decoder
export: tt-transformers
high: HiFi2+fp32:w=bfp8
low: LoFi:w=bfp4
rest: HiFi2:w=bfp8 # the head, which a decoder config does not reach
block_axis: output
reorders_heads: true # it interleaves the two halves of each query and key head, for its RoPE
weights: [bf16, bfp8, bfp4]
activations: [bf16]
groups:
  - {name: WQKV, roles: [q, k, v, qkv], per: layer}
  - {name: WO, roles: [o], per: layer}
  - {name: FF1_FF3, roles: [gate, up, gate_up], per: layer}
  - {name: FF2, roles: [down], per: layer}
settings:
  operators:
    WQKV: [LI_QKV_DECODE, LI_QKV_PREFILL]
    WO: [LI_O_DECODE, LI_O_PREFILL]
    FF1_FF3: [LI_FF1_FF3]
    FF2: [LI_FF2]
  # The first name with a weight's fidelity and accumulation is the one written.
  fidelities:
    LOFI: LoFi
    HIFI2: HiFi2+fp32
    HIFI2_FP16: HiFi2
    HIFI2_NA: HiFi2
    HIFI4: HiFi4+fp32
    HIFI4_FP32: HiFi4+fp32
