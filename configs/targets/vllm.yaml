about: vLLM; an llm-compressor recipe or a packed checkpoint
export: vllm
high: HiFi4+fp32:w=fp8_row:a=fp8_row # the scheme FP8_DYNAMIC
low: HiFi4+fp32:w=nvfp4:a=nvfp4 # the scheme NVFP4
fixed_math: true
block_axis: input
weights: [bf16, fp8_tensor, fp8_row, fp8_block, mxfp8, mxfp4, nvfp4, int4, int4_g64, int4_g32]
activations: [bf16, same]
whole_blocks: true
groups:
  - {name: experts, experts: all, per: layer}
  - {name: qkv, roles: [q, k, v], per: parent}
  - {name: gate_up, roles: [gate, up], per: parent}
  - {name: merged, per: merged}
alone: [qkv, o, gate_up, down, other]
assumes:
  kv_cache_dtype: auto # the KV cache is not quantised
settings:
  # compressed-tensors' QuantizationArgs for each format.
  weights:
    fp8_tensor: &fp8 {num_bits: 8, type: float, symmetric: true, strategy: tensor, dynamic: false}
    fp8_row: {<<: *fp8, strategy: channel}
    fp8_block: {<<: *fp8, strategy: block, block_structure: [128, 128]}
    mxfp8: &mxfp8
      {<<: *fp8, strategy: group, group_size: 32, scale_dtype: torch.uint8, zp_dtype: torch.uint8}
    mxfp4: &mxfp4 {<<: *mxfp8, num_bits: 4}
    nvfp4: &nvfp4
      {<<: *fp8, num_bits: 4, strategy: tensor_group, group_size: 16,
       scale_dtype: torch.float8_e4m3fn, zp_dtype: torch.float8_e4m3fn}
    int4: &int4 {<<: *fp8, num_bits: 4, type: int, strategy: group, group_size: 128}
    int4_g64: {<<: *int4, group_size: 64}
    int4_g32: {<<: *int4, group_size: 32}
  activations:
    fp8_tensor: {<<: *fp8, dynamic: true}
    fp8_row: {<<: *fp8, strategy: token, dynamic: true}
    fp8_block: {<<: *fp8, strategy: group, group_size: 128, dynamic: true}
    mxfp8: {<<: *mxfp8, dynamic: true}
    mxfp4: {<<: *mxfp4, dynamic: true}
    nvfp4: {<<: *nvfp4, dynamic: local, observer: static_minmax}
