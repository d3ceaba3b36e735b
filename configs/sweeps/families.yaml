# One small case of each family and device kernel, each checked against its reference.
global: {num_runs: 5, warmup_tries: 1}
benchmarks:
- name: gemm_generalized
  sweep: {in_dtype: [float32, bfloat16, float8, float4], m: 256, k: 256, n: 256}
- {name: gemm_fp8_rowwise_w_dequantize, m: 256, k: 512, n: 256}
- {name: gemm_fp8_b128_fp32, m: 256, k: 512, n: 256}
- {name: gemm_mxfp8_b32, m: 256, k: 512, n: 256}
- {name: transformer_layer_moe, model_dim: 128, mslen: 64}
- name: attention_flashed
  sweep: {mode: [fwd, bwd], seq_len: 128, num_q_heads: 4, num_kv_heads: 2, head_dim: 64}
- {name: tokamax_splash_attention, batch_size: 1, q_seq_len: 64, kv_seq_len: 128, q_heads: 4,
   kv_heads: 2, qk_head_dim: 64, v_head_dim: 64, dtype: bfloat16}
- {name: hbm_bandwidth, size: 1048576, op_type: triad}
- {name: host_device, data_size_mib: 4}
- {name: quantization, m: 256, n: 256}
- {name: swiglu, batch: 256, dim: 256, sweep: {mode: [fwd, bwd]}}
- {name: rope, batch: 1, heads: 4, seq_len: 128, head_dim: 64}
- {name: scipy_signal_convolve2d, input_size: 64, kernel_size: 5}
- {name: lax_conv_general_dilated, batch_size: 2, input_h: 32, input_w: 32, kernel_h: 3, kernel_w: 3,
   in_channel: 16, out_channel: 16, padding_mode: same, stride: 1, dilation: 1, dtype: float32}
- {name: all_reduce, matrix_dim: 64}
- {name: collective_matmul_two_directions, m: 1680, k: 64, n: 64}
- {name: device_to_device, data_size_mib: 1}
- {name: send_recv, source_id: 0, target_id: 1, num_elements: 65536, dtype: bfloat16}
