# The built-ins that `name` takes. Each parameter has a default.

current:
  gemm_generalized:
    family: general_gemm
    columns: mean_flops
    defaults:
      {m: 1024, k: 1024, n: 1024, in_dtype: float8_e4m3fn, out_dtype: bfloat16,
       use_scaling_factors: false, transpose_a: false, transpose_b: false, alpha: 1.0, beta: 0.0}
    ignores: [dtype, seed]
  attention_flashed:
    family: grouped_attention
    columns: mean_flops
    defaults:
      {mode: fwd, causal: true, batch: 1, seq_len: 8192, num_q_heads: 56, num_kv_heads: 56,
       head_dim: 128, dtype: bfloat16}
  transformer_layer_moe:
    family: layer
    columns: mean_flops
    defaults: {model_dim: 7168, mslen: 1024, dtype: bfloat16}
    ignores: [tp, etp, cp, ep]

  all_reduce: &collective
    family: mesh_collective
    columns: mean_collective
    defaults:
      <<: &mesh {matrix_dim: 1024, dtype: bfloat16, mesh_shape: null, sharding_strategy: null}
      reduce_op: sum
    fixed: {operation: all_reduce}
    ignores: [seed]
    all_devices: true
  all_gather: &moving
    {<<: *collective, defaults: *mesh, ignores: [seed, reduce_op], fixed: {operation: all_gather}}
  all_to_all: {<<: *moving, fixed: {operation: all_to_all}}
  reduce_scatter: {<<: *moving, fixed: {operation: reduce_scatter}}
  device_to_device:
    family: pair_transfers
    columns: mean_pairs
    defaults:
      {data_size_mib: 1024, direction: uni, dtype: bfloat16, src_device_index: null,
       dst_device_index: null}
    ignores: [seed]
    all_devices: true

  hbm_bandwidth: &stream
    family: copy
    columns: mean_bytes
    defaults: {op_type: copy, size: 134217728, dtype: bfloat16, device_id: 0}
    renamed: {size: num_elements}
  simple_add: {<<: *stream, defaults: {size: 1048576, dtype: bfloat16}, fixed: {op_type: add}}
  host_to_device: &transfer
    family: host_transfer
    columns: mean_host_transfer
    defaults: {data_size_mib: 64}
    fixed: {directions: [upload]}
    ignores: [dtype]
  device_to_host: {<<: *transfer, fixed: {directions: [download]}}

  swiglu: &rows
    family: row_function
    columns: mean_bytes
    defaults: {batch: 1024, dim: 4096, mode: fwd, dtype: bfloat16}
    fixed: {function: swiglu, passes: {fwd: 1.5, bwd: 2.5}, operations: 5}
  rmsnorm: {<<: *rows, fixed: {function: rmsnorm, passes: {fwd: 2, bwd: 3}, operations: 5}}
  sigmoid: {<<: *rows, fixed: {function: sigmoid, passes: {fwd: 2, bwd: 3}, operations: 4}}
  rope:
    family: rope
    columns: mean_bytes
    defaults: {batch: 32, heads: 32, seq_len: 1024, head_dim: 128}
    ignores: [dtype]
  quantization:
    family: quantization
    columns: mean_bytes
    defaults: {m: 4096, n: 4096}
    fixed: {reads: 1}
    ignores: [dtype]
