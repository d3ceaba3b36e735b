# What --arch compiles for with no GPU. shared_memory is the most that one block may take, in bytes.
sm80: {backend: cuda, arch: 80, warp_size: 32, shared_memory: 166912} # A100
sm86: {backend: cuda, arch: 86, warp_size: 32, shared_memory: 101376} # A10, RTX 3090
sm89: {backend: cuda, arch: 89, warp_size: 32, shared_memory: 101376} # L40, RTX 4090
sm90: {backend: cuda, arch: 90, warp_size: 32, shared_memory: 232448} # H100, H200
sm100: {backend: cuda, arch: 100, warp_size: 32, shared_memory: 232448} # B200
sm120: {backend: cuda, arch: 120, warp_size: 32, shared_memory: 101376} # RTX 5090, RTX PRO 6000
gfx90a: {backend: hip, arch: gfx90a, warp_size: 64, shared_memory: 65536} # MI210, MI250
gfx942: {backend: hip, arch: gfx942, warp_size: 64, shared_memory: 65536} # MI300
gfx950: {backend: hip, arch: gfx950, warp_size: 64, shared_memory: 163840} # MI350, MI355
