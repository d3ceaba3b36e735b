about: Tenstorrent's PyTorch compiler, as its benchmarks set it up
export: tt-xla
high: HiFi4+fp32:w=bfp8
low: HiFi4+fp32:w=bfp4
rest: HiFi4+fp32:w=bfp8 # a tied head, whose matmul the compiler casts although no key can reach it
fixed_math: true
# The device casts a matmul's [in, out] operand, when permute-matmul fusion is off.
block_axis: output
weights: [bf16, bfp8, bfp4]
activations: [bf16]
groups:
  - {name: experts, experts: fused, per: layer}
  - {name: qkv, roles: [q, k, v], per: parent}
  - {name: one_input, per: input, at_least: 3}
alone: [qkv, o, gate, up, gate_up, down, head, other]
device_casts: [bfp8]
runs_at: HiFi2+l1acc
casts_routers: true
kv_cache: bfp8
assumes:
  optimization_level: 2
  experimental_enable_permute_matmul_fusion: false
  experimental-kv-cache-dtype: bfp_bf8
  experts_implementation: tt_dense # with a gather in the way, experts may not be cast
