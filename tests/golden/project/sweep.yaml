benchmarks:
- benchmark_name: own.step
  benchmark_sweep_params:
  - n: [1, 2, 3]
  csv_path: tables
