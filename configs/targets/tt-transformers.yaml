about: tt-metal's LLM library; a config for each decoder
export: tt-transformers
high: HiFi2+fp32:w=bfp8
low: LoFi+l1acc:w=bfp4
rest: HiFi2+l1acc:w=bfp8 # the head, which a decoder config does not reach
rest_of_experts: LoFi+l1acc:w=bfp8 # nor does it reach routed experts
block_axis: output
reorders_heads: true # it interleaves the two halves of each query and key head, for its RoPE
weights: [bf16, bfp8, bfp4]
activations: [bf16]
groups:
  - {name: WQKV, roles: [q, k, v, qkv], per: layer}
  - {name: WO, roles: [o], per: layer}
  - {name: FF1_FF3, roles: [gate, up, gate_up], experts: none, per: layer}
  - {name: FF2, roles: [down], experts: none, per: layer}
kv_cache: bfp8
model_variable: HF_MODEL
weight_cache_variable: TT_CACHE_PATH
assumes:
  ACTIVATION: unset # in each decoder's precision_cfg
settings:
  operators:
    WQKV: [LI_QKV_DECODE, LI_QKV_PREFILL]
    WO: [LI_O_DECODE, LI_O_PREFILL]
    FF1_FF3: [LI_FF1_FF3]
    FF2: [LI_FF2]
  # The library's own choice for what a section leaves out.
  default_fidelities: {WQKV: HIFI2, WO: HIFI2, FF1_FF3: HIFI2_FP16, FF2: HIFI2_FP16}
  # What it gives, in place of those and of BFP8, to a decoder that lacks the section.
  preset: {precision_cfg: {FF1_FF3: BFP4}, fidelity_cfg: {LI_FF1_FF3: LOFI}}
  # The first name with a weight's fidelity and accumulator is the one written.
  fidelities:
    LOFI: LoFi+l1acc
    HIFI2: HiFi2+fp32
    HIFI2_FP16: HiFi2+l1acc
    HIFI2_NA: HiFi2
    HIFI4: HiFi4+fp32
    HIFI4_FP32: HiFi4+fp32
