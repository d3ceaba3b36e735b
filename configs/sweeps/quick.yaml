# A first look at a device: products, bandwidth, and one case of most other families.
benchmarks:
- benchmark_name: gemm_multiple_run
  benchmark_sweep_params:
  - {dtype: [float32, bfloat16, float8], m: {start: 64, end: 1024, multiplier: 2},
     k: SAME_AS_m, n: SAME_AS_m}
- benchmark_name: single_device_hbm_copy
  benchmark_sweep_params:
  - {dtype: float32, num_elements: {start: 16384, end: 16777216, multiplier: 4}}
- benchmark_name: inference_add
  benchmark_sweep_params:
  - {dtype: [float32, bfloat16], m: {start: 64, end: 4096, multiplier: 4}, n: 1024}
- benchmark_name: quantization
  benchmark_sweep_params:
  - {quant_dtype: [float8_e4m3fn, float4_e2m1fn], m: 512, n: 1024}
- benchmark_name: rmsnorm_fwd
  benchmark_params:
  - {m: 512, n: 1024}
- benchmark_name: scipy_signal_convolve2d
  benchmark_params:
  - {input_size: 128, kernel_size: 5}
- benchmark_name: tokamax_splash_attention
  benchmark_sweep_params:
  - {batch_size: 1, q_seq_len: 256, kv_seq_len: 256, q_heads: 4, kv_heads: 2,
     qk_head_dim: 64, v_head_dim: 64, mode: [fwd, bwd]}
- benchmark_name: psum
  benchmark_sweep_params:
  - {mesh_shape: "2", dtype: float32, matrix_dim: [16, 128, 1024]}
