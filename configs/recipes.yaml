# What llm-compressor's recipes mean, as of its 0.15 with compressed-tensors 0.21 and vLLM 0.36.

# The names that `scheme` takes, as the formats of weights and of activations.
presets:
  UNQUANTIZED: [bf16, bf16]
  FP8: [fp8_rescaled, fp8_static]
  FP8_DYNAMIC: [fp8_row, fp8_row]
  FP8_BLOCK: [fp8_block, fp8_block]
  NVFP4: [nvfp4, nvfp4]
  NVFP4A16: [nvfp4, bf16]
  MXFP4: [mxfp4, mxfp4]
  MXFP4A16: [mxfp4, bf16]
  MXFP4XFP8: [mxfp4, fp8_block]
  MXFP8: [mxfp8, mxfp8]
  MXFP8A16: [mxfp8, bf16]
  INT8: [int8_row, int8_row]
  W8A8: [int8_row, int8_row]
  W8A16: [int8, bf16]
  W7A16: [int7, bf16]
  W7A8: [int7, int8_row]
  W6A16: [int6, bf16]
  W6A8: [int6, int8_row]
  W5A16: [int5, bf16]
  W5A8: [int5, int8_row]
  W4A16: [int4, bf16]
  W4A16_ASYM: [int4_asym, bf16]
  W4AFP8: [int4, fp8_row]
  W4A8: [int4, int8_row]
  W4A4: [int4, int4_row]
  W3A16: [int3, bf16]
  W3A8: [int3, int8_row]
  W3A4: [int3, int4_row]
  W2A16: [int2, bf16]
  W2A8: [int2, int8_row]
  W2A4: [int2, int4_row]
unemulated_presets: [MXFP6A16, MXFP6A8, LUTB, LUTB_BLOCK32]

# The floating-point formats, by their arguments. `scale_dtype` may be left out where `implied`.
floats:
  weights:
    fp8_tensor: {num_bits: 8, strategy: tensor}
    fp8_row: {num_bits: 8, strategy: channel}
    fp8_block: {num_bits: 8, strategy: block, block_structure: [128, 128]}
    mxfp8: {num_bits: 8, strategy: group, group_size: 32, scale_dtype: uint8}
    mxfp4: {num_bits: 4, strategy: group, group_size: 32, scale_dtype: uint8}
    nvfp4:
      {num_bits: 4, strategy: tensor_group, group_size: 16, scale_dtype: float8_e4m3fn,
       implied: true}
  activations:
    fp8_static: {num_bits: 8, strategy: tensor}
    fp8_tensor: {num_bits: 8, strategy: tensor, dynamic: true}
    fp8_row: {num_bits: 8, strategy: token, dynamic: true}
    fp8_block: {num_bits: 8, strategy: group, group_size: 128, dynamic: true}
    mxfp8: {num_bits: 8, strategy: group, group_size: 32, dynamic: true, scale_dtype: uint8}
    mxfp4: {num_bits: 4, strategy: group, group_size: 32, dynamic: true, scale_dtype: uint8}
    nvfp4:
      {num_bits: 4, strategy: tensor_group, group_size: 16, dynamic: local,
       scale_dtype: float8_e4m3fn, implied: true}

# The pairs that vLLM runs as a recipe gives them, as regular expressions on `WEIGHTS ACTIVATIONS`.
served:
  modules:
    - fp8_(tensor|rescaled|row) (bf16|fp8|fp8_row|fp8_static)
    - fp8_block (bf16|fp8_block)
    - mxfp8 (bf16|mxfp8)
    - mxfp4 (bf16|mxfp4|fp8_row|fp8_block)
    - nvfp4 (bf16|nvfp4)
    - int\d(_asym)?(_g\d+|_row)? bf16
    - int8_(row|tensor) int8(_asym)?_(row|static)
    - int[2-7](_asym)?(_g\d+|_row)? int8_row
    - int[2-4](_asym)?(_g\d+|_row)? int4_row
    - int4(_g\d+)? fp8_row
  experts:
    - fp8_(tensor|rescaled) (fp8|fp8_static)
    - fp8_row fp8_row
    - fp8_block fp8_block
    - mxfp8 mxfp8
    - mxfp4 (bf16|mxfp4|fp8_row|fp8_block)
    - nvfp4 (bf16|nvfp4)
    - int\d(_asym)?(_g\d+|_row)? bf16
    - int8_row int8_row
    - int4(_g\d+|_row)? int8_row
    - int4(_g\d+)? fp8_row

# Modifiers that choose better values within a recipe's formats, each with its own settings, of
# this release and of earlier ones. The emulator runs none of them, and the result says so.
algorithms:
  GPTQModifier:
    [block_size, dampening_frac, percdamp, actorder, offload_hessians, batched_quantization,
     quantize, disable_quantization_observer_epoch]
  AWQModifier: [mappings, duo_scaling, n_grid, offload_device, max_chunk_memory]
  AutoRoundModifier: [iters, lr, batch_size, enable_torch_compile, device_ids, disable_opt_rtn]
  SmoothQuantModifier: &smoothing
    [smoothing_strength, mappings, algorithm, calibration_function]
  LogarithmicEqualizationModifier: *smoothing

# Fields of any modifier that change no number.
bookkeeping:
  [index, group, start, end, update, requires_calibration_data, bypass_divisibility_checks,
   sequential_update, sequential_targets, num_calibration_steps]

# Modifiers after which the model is another, so that its formats alone would say nothing of it.
refused:
  prunes the model:
    [SparseGPTModifier, WandaPruningModifier, MagnitudePruningModifier, ConstantPruningModifier,
     REAPPruningModifier, MoNePruningModifier]
  rotates the model's matrices: [SpinQuantModifier, QuIPModifier]
  trains the model: [QADModifier, OutputDistillationModifier]
