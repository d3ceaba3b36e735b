# What the built-in benchmarks' parameters take. docs/architecture.md says how to add a benchmark.

dtypes:
  float32: {full_name: float32, in_hlo: f32, bits: 32, aliases: [fp32, f32]}
  bfloat16: {full_name: bfloat16, in_hlo: bf16, bits: 16, aliases: [bf16]}
  float16: {full_name: float16, in_hlo: f16, bits: 16, aliases: [fp16, f16]}
  float8: {full_name: float8_e4m3fn, in_hlo: f8e4m3fn, bits: 8, aliases: [fp8]}
  float4: {full_name: float4_e2m1fn, in_hlo: f4e2m1fn, bits: 4, aliases: [fp4]}
  int32: {full_name: int32, in_hlo: s32, bits: 32}

repeats: {num_runs: 10, warmup_tries: 3}

# Each parameter's kind, or its choices. One that is not listed is a size: a whole number from 1.
parameters:
  num_runs: runs
  n_repeats: runs
  warmup_tries: warmups
  source_id: index
  target_id: index
  op_dimension: index
  dimension: dimensions
  data_size_mib: amount
  dtype: dtype
  in_dtype_str: dtype
  out_dtype_str: dtype
  quant_dtype: code_dtype
  mesh_shape: mesh
  sharding_strategy: mesh
  dimension_numbers: layouts
  causal: switch
  scale: switch
  tune_pallas_only: switch
  padding_mode: [full, same, valid]
  mode: [fwd, bwd, combined]
  gap_strategy:
    - data_gen_every_iter_block_every_iter
    - data_gen_once_block_every_iter
    - data_gen_once_noblock
  in_dtype: dtype
  out_dtype: dtype
  min_duration_s: seconds
  alpha: factor
  beta: factor
  seed: index
  device_id: index
  src_device_index: index
  dst_device_index: index
  use_scaling_factors: switch
  transpose_a: switch
  transpose_b: switch
  op_type: [copy, scale, add, triad]
  reduce_op: [sum, mean, max, min]
  direction: [uni, bi]

# An entry's `model` gives it those of these sizes that its benchmark takes.
models:
  LLM-36B: {model_dim: 7168, seq_len: 8192, num_q_heads: 56, num_kv_heads: 56, head_dim: 128}
  LLM-100B: {model_dim: 8192, seq_len: 16384, num_q_heads: 64, num_kv_heads: 8, head_dim: 128}
  LLM-200B: &large
    {model_dim: 16384, seq_len: 16384, num_q_heads: 128, num_kv_heads: 8, head_dim: 128}
  LLM-400B: *large
