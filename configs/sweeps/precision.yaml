# What each precision buys on a GPU: a 4096-wide linear layer, from one token to a long prompt.
benchmarks:
- benchmark_name: gemm_multiple_run
  num_runs: 30
  benchmark_sweep_params:
  - {dtype: [bfloat16, float8, float4], m: {start: 1, end: 16384, multiplier: 4}, k: 4096, n: 4096}
- benchmark_name: gemm_fp8_rowwise_w_dequantize # with the cost of quantising both operands
  num_runs: 30
  benchmark_sweep_params:
  - {m: {start: 1, end: 16384, multiplier: 4}, k: 4096, n: 4096}
