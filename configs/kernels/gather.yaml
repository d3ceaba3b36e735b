# The built-in sparse-MLP matmuls. Grids and candidates are written as for --grid.
kernels:
  col: matmul_gather_kernel_col
  row: matmul_gather_kernel_row
hidden_ratio: 4
table: configs/gemm # where Polar-Sparsity looks, from the working folder

gpu:
  grid:
    batch: [1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 256, 512]
    percent: 5..100:5
  candidates:
    # Small batches are bound by memory: narrow tiles make enough blocks, and deep ones few steps.
    - {BLOCK_SIZE_M: 16, BLOCK_SIZE_N: [16, 32], BLOCK_SIZE_K: 64..256*2, GROUP_SIZE_M: 8, num_warps: 2, num_stages: 5}
    - {BLOCK_SIZE_M: 16, BLOCK_SIZE_N: 32..128*2, BLOCK_SIZE_K: 64..256*2, GROUP_SIZE_M: 8, num_warps: 4, num_stages: 3}
    - {BLOCK_SIZE_M: [32, 64], BLOCK_SIZE_N: 32..128*2, BLOCK_SIZE_K: [64, 128], GROUP_SIZE_M: 8, num_warps: 4, num_stages: [3, 5]}
    - {BLOCK_SIZE_M: 128, BLOCK_SIZE_N: 32..128*2, BLOCK_SIZE_K: [32, 64], GROUP_SIZE_M: 8, num_warps: 4, num_stages: 4}
    - {BLOCK_SIZE_M: [64, 128], BLOCK_SIZE_N: [128, 256], BLOCK_SIZE_K: 64, GROUP_SIZE_M: 8, num_warps: 8, num_stages: 3}
    - {BLOCK_SIZE_M: 256, BLOCK_SIZE_N: [64, 128], BLOCK_SIZE_K: 64, GROUP_SIZE_M: 8, num_warps: 8, num_stages: 3}

# The interpreter runs each block in Python, and ignores warps and stages.
interpreter:
  max_in_features: 256
  grid:
    batch: [1, 8, 32]
    percent: [10, 25, 50]
  candidates:
    - {BLOCK_SIZE_M: [16, 32], BLOCK_SIZE_N: [64, 128], BLOCK_SIZE_K: [64, 128], GROUP_SIZE_M: 8, num_warps: 4, num_stages: 3}
