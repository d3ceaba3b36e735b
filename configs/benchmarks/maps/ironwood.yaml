# accelerator-microbenchmarks' own JAX functions, in Ironwood/src of its branch main_legacy.
folder: Ironwood/src
traces: true  # they read their times from a trace
functions:
  all_gather: benchmark_collectives.all_gather_benchmark
  psum: benchmark_collectives.psum_benchmark
  psum_scatter: benchmark_collectives.psum_scatter_benchmark
  all_to_all: benchmark_collectives.all_to_all_benchmark
  send_recv: benchmark_send_recv.send_recv_benchmark
  tokamax_splash_attention: benchmark_attention.tokamax_splash_attention_benchmark
  single_device_hbm_copy: benchmark_hbm.single_device_hbm_copy
  host_device: benchmark_host_device.benchmark_host_device
  gemm_simple: benchmark_gemm.gemm_simple
  gemm_simple_with_dtype: benchmark_gemm.gemm_simple_with_dtype
  gemm_multiple_run: benchmark_gemm.gemm_multiple_run
  gemm: benchmark_gemm.gemm
  gemm_accum: benchmark_gemm.gemm_accum
  gemm_throttling: benchmark_gemm_throttling.gemm_throttling
  gemm_fp8_rowwise: benchmark_gemm_numerics.gemm_fp8_rowwise
  gemm_fp8_rowwise_w_dequantize: benchmark_gemm_numerics.gemm_fp8_rowwise_w_dequantize
  gemm_fp8_rowwise_static_scaling: benchmark_gemm_numerics.gemm_fp8_rowwise_static_scaling
  gemm_fp8_b128_fp32: benchmark_gemm_numerics.gemm_fp8_b128_fp32
  gemm_fp8_b128_fp32_static_scaling: benchmark_gemm_numerics.gemm_fp8_b128_fp32_static_scaling
  gemm_mxfp8_b32: benchmark_gemm_numerics.gemm_mxfp8_b32
  gemm_mxfp8_b32_static_scaling: benchmark_gemm_numerics.gemm_mxfp8_b32_static_scaling
  quantization: benchmark_compute.quantization
  quantization_static_scaling: benchmark_compute.quantization_static_scaling
  transpose_quantization: benchmark_compute.transpose_quantization
  transpose_quantization_static_scaling: benchmark_compute.transpose_quantization_static_scaling
  swiglu_fwd: benchmark_compute.swiglu_fwd
  swiglu_bwd: benchmark_compute.swiglu_bwd
  rmsnorm_fwd: benchmark_compute.rmsnorm_fwd
  rmsnorm_bwd: benchmark_compute.rmsnorm_bwd
  add: benchmark_compute.add
  inference_add: benchmark_inference_compute.add
  inference_rmsnorm: benchmark_inference_compute.rmsnorm
  inference_silu_mul: benchmark_inference_compute.silu_mul
  inference_sigmoid: benchmark_inference_compute.sigmoid
