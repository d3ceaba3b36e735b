# The built-ins that `benchmark_name` takes.

legacy:
  # Between ranks
  all_gather: &collective
    family: collective
    columns: collective
    needs: [matrix_dim, dtype]
    defaults: &mesh
      {ici_size: null, dcn_size: null, mesh_shape: null, sharding_strategy: null, op_dimension: 1}
    fixed: {operation: all_gather}
  psum:
    <<: *collective
    needs: [matrix_dim]
    defaults: {<<: *mesh, dtype: bfloat16}
    fixed: {operation: all_reduce}
  psum_scatter: {<<: *collective, fixed: {operation: reduce_scatter}}
  all_to_all: {<<: *collective, fixed: {operation: all_to_all}}
  ppermute:
    <<: *collective
    needs: [matrix_dim, dtype, ici_size]
    defaults: {dcn_size: 1}
    fixed: {operation: permute}
  send_recv:
    family: send_recv
    columns: point_to_point
    needs: [source_id, target_id, num_elements, dtype]
    defaults: {n_repeats: null}

  # Products over several devices
  naive_matmul: &sharded
    family: sharded_matmul
    columns: matmul_and_traffic
    needs: [m, k, n]
    fixed: {method: gather}
    all_devices: true
  multilayer_collective_matmul: {<<: *sharded, columns: matmul, fixed: {method: two_layers}}
  collective_matmul_one_direction: {<<: *sharded, columns: matmul, fixed: {method: ring}}
  collective_matmul_two_directions: {<<: *sharded, columns: matmul, fixed: {method: two_way_ring}}

  # Products
  gemm_simple: &gemm {family: gemm, columns: flops, needs: [m, k, n]}
  single_host_naive_matmul: {<<: *gemm, columns: matmul_and_traffic, fixed: {dtype: bfloat16}}
  gemm_simple_with_dtype:
    family: typed_gemm
    columns: typed_flops
    needs: [m, k, n, in_dtype_str, out_dtype_str]
  gemm_multiple_run: {<<: *gemm, defaults: {dtype: float8}}
  gemm_multiple_devices: {<<: *gemm, defaults: {dtype: float8}, all_devices: true}
  gemm_throttling:
    <<: *gemm
    defaults: {dtype: float8, gap_strategy: data_gen_every_iter_block_every_iter}
  gemm: {<<: *gemm, fixed: {scaled: true}}
  gemm_accum: {<<: *gemm, fixed: {scaled: true, accumulate: true, extra_flops: 1}}
  gemm_fp8_rowwise: {<<: *gemm, fixed: {quantize: {}}}
  gemm_fp8_rowwise_w_dequantize: {<<: *gemm, fixed: {quantize: {}, scaled: true}}
  gemm_fp8_rowwise_static_scaling: {<<: *gemm, fixed: {quantize: {limit: 224}}}
  gemm_fp8_b128_fp32: {<<: *gemm, fixed: {quantize: {block: 128}, scaled: true}}
  gemm_fp8_b128_fp32_static_scaling:
    {<<: *gemm, fixed: {quantize: {block: 128, limit: 224}, scaled: true}}
  gemm_mxfp8_b32: {<<: *gemm, fixed: {quantize: {block: 32, power_of_two: true}, scaled: true}}
  gemm_mxfp8_b32_static_scaling:
    {<<: *gemm, fixed: {quantize: {block: 32, power_of_two: true, limit: 224}, scaled: true}}

  # Convolutions
  numpy_convolve: &signal
    family: signal_convolution
    columns: convolution
    needs: [input_size, kernel_size]
    defaults: {padding_mode: same}
    fixed: {commutes: true}
  scipy_signal_convolve: {<<: *signal, needs: [input_size, kernel_size, dimension], fixed: {}}
  scipy_signal_convolve2d: {<<: *signal, fixed: {dimension: 2}}
  lax_conv_general_dilated:
    family: conv_layer
    columns: convolution
    needs: [batch_size, input_h, input_w, kernel_h, kernel_w, in_channel, out_channel,
            padding_mode, stride, dilation, dtype]
    defaults: {dimension_numbers: "NHWC,HWIO,NHWC"}

  # Attention
  tokamax_splash_attention:
    family: attention
    columns: time
    needs: [batch_size, q_seq_len, kv_seq_len, q_heads, kv_heads, qk_head_dim, v_head_dim]
    defaults: {mode: fwd, causal: true, num_samples: 256, tune_pallas_only: true, dtype: float32}
  splash_attention: &older_attention
    family: self_attention
    columns: time
    needs: [batch, seq_len, d_model, num_heads]
    defaults: {causal: true, dtype: float32}
    aliases: [pallas_flash_attention]
  naive_attention:
    <<: *older_attention
    defaults: {causal: true, scale: false, dtype: float32}
    fixed: {unfused: true}
    aliases: []
  flax_nnx_attention:
    <<: *older_attention
    defaults: {causal: false, dtype: float32}
    aliases: [flax_linen_attention, keras_attention]

  # Copies
  single_device_hbm_copy:
    {family: copy, columns: copy, needs: [num_elements, dtype], aliases: [single_chip_hbm_copy]}
  multiple_device_hbm_copy:
    {family: copy, columns: copy, needs: [num_elements, dtype], all_devices: true}
  host_device:
    family: host_transfer
    columns: host_transfer
    needs: [data_size_mib]
    defaults: {num_runs: 100, warmup_tries: 2}

  # Quantisation
  quantization: &quantization
    {family: quantization, columns: bytes, needs: [m, n], defaults: {quant_dtype: float8_e4m3fn}}
  quantization_static_scaling: {<<: *quantization, defaults: {}, fixed: {scaling: {limit: 224}}}
  transpose_quantization: {<<: *quantization, defaults: {}, fixed: {transpose: true}}
  transpose_quantization_static_scaling:
    {<<: *quantization, defaults: {}, fixed: {transpose: true, scaling: {limit: 224}}}

  # Row by row
  add: &training
    {family: elementwise, columns: bytes, needs: [m, n], fixed: {function: add, passes: 3}}
  swiglu_fwd: {<<: *training, fixed: {function: swiglu, passes: 1.5}}
  swiglu_bwd: {<<: *training, fixed: {function: swiglu, passes: 2.5, backward: true}}
  rmsnorm_fwd: {<<: *training, fixed: {function: rmsnorm, passes: 3}}
  rmsnorm_bwd: {<<: *training, fixed: {function: rmsnorm, passes: 3, backward: true}}
  inference_add: &inference {<<: *training, needs: [m, n, dtype]}
  inference_rmsnorm: {<<: *inference, fixed: {function: rmsnorm, passes: 3}}
  inference_silu_mul: {<<: *inference, fixed: {function: silu_mul, passes: 3}}
  inference_sigmoid: {<<: *inference, fixed: {function: sigmoid, passes: 2}}
