about: tt-xla's vLLM plugin; a config with vLLM's names
extends: tt-xla-default-axis
groups:
  - {name: experts, experts: fused, per: layer}
  - {name: merged, per: merged}
  - {name: one_input, per: input, at_least: 3}
alone: [q, k, v, qkv, o, gate, up, gate_up, down, head, other]
config_variable: TT_BENCHMARK_WEIGHT_OVERRIDES
assumes:
  optimization_level: 2
  experimental_enable_permute_matmul_fusion: true
  experimental_kv_cache_dtype: bfp_bf8
  enable_tensor_parallel: false # with it, merged modules are split into tensors that no key reaches
settings: {names: vllm}
