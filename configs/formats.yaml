# Number formats, by canonical name. Names and aliases are matched in any letter case.
#   bits:   stored bits a weight, with the shared exponent or block scale counted in
#   error:  the relative RMS error of casting Gaussian values, which guides a search without scores
#   block:  neighbours that share an exponent or scale (0: a whole row, tile or tensor, or none)
#   short:  the spelling in rule text and tables
#   ttnn:   whether ttnn has a dtype of the canonical name
#   tt_xla: its name in a tt-xla config
#   weights_only: whether no toolchain has it for activations
#   calibrated: whether vLLM fixes a scale of such activations beforehand, from calibration text
#   gguf:   whether it is one of llama.cpp's types. Its `block` is then what must divide a row
# Any other integer format is known by the form of its name: see docs/number-formats.md.
float32: {bits: 32, error: 0, short: fp32, ttnn: true, about: IEEE single precision}
bfloat16: {bits: 16, error: 0.0017, short: bf16, ttnn: true, tt_xla: bf16, about: brain float}
bfloat8_b:
  {bits: 8.5, error: 0.0078, block: 16, short: bfp8, ttnn: true, tt_xla: bfp_bf8,
   about: "Tenstorrent block float, 7 magnitude bits"}
bfloat4_b:
  {bits: 4.5, error: 0.117, block: 16, short: bfp4, ttnn: true, tt_xla: bfp_bf4,
   about: "Tenstorrent block float, 3 magnitude bits"}
fp8_tensor:
  {bits: 8, error: 0.026, short: fp8, aliases: [fp8_e4m3], about: "E4M3, one scale a tensor"}
fp8_row:
  {bits: 8, error: 0.026, short: fp8_row, aliases: [fp8_channel], about: "E4M3, one scale a row"}
fp8_static:
  {bits: 8, error: 0.026, short: fp8_static, calibrated: true,
   about: "E4M3 activations, one scale from calibration"}
fp8_rescaled:
  {bits: 8, error: 0.026, short: fp8_rescaled, weights_only: true,
   about: "fp8, cast again to the largest scale in a merged module"}
fp8_block: {bits: 8, error: 0.026, short: fp8_block, about: "E4M3, one scale a 128 x 128 tile"}
mxfp8:
  {bits: 8.25, error: 0.029, block: 32, short: mxfp8, about: "E4M3, a power-of-two scale a block"}
mxfp4:
  {bits: 4.25, error: 0.115, block: 32, short: mxfp4, about: "E2M1, a power-of-two scale a block"}
nvfp4:
  {bits: 4.5, error: 0.095, block: 16, short: nvfp4, calibrated: true,
   about: "E2M1, an E4M3 scale a block and a tensor scale"}
int4:
  {bits: 4.125, error: 0.111, block: 128, short: int4, aliases: [int4_g128], weights_only: true,
   about: "integers from -8 to 7, a bf16 scale a block"}
int4_g64:
  {bits: 4.25, error: 0.103, block: 64, short: int4_g64, weights_only: true,
   about: "int4 in blocks of 64"}
int4_g32:
  {bits: 4.5, error: 0.095, block: 32, short: int4_g32, weights_only: true,
   about: "int4 in blocks of 32"}
q8_0:
  {bits: 8.5, error: 0.005, block: 32, short: q8_0, gguf: true,
   about: "llama.cpp; 8-bit integers, a scale for each 32"}
q6_k:
  {bits: 6.5625, error: 0.0173, block: 256, short: q6_k, gguf: true,
   about: "llama.cpp; 6-bit integers, a scale for each 16"}
q5_k:
  {bits: 5.5, error: 0.0351, block: 256, short: q5_k, gguf: true,
   about: "llama.cpp; 5-bit integers, a scale and a minimum for each 32"}
q5_0:
  {bits: 5.5, error: 0.0401, block: 32, short: q5_0, gguf: true,
   about: "llama.cpp; 5-bit integers, a scale for each 32"}
q4_k:
  {bits: 4.5, error: 0.0705, block: 256, short: q4_k, gguf: true,
   about: "llama.cpp; 4-bit integers, a scale and a minimum for each 32"}
iq4_nl:
  {bits: 4.5, error: 0.0734, block: 32, short: iq4_nl, gguf: true,
   about: "llama.cpp; 16 uneven values, a scale for each 32"}
q4_0:
  {bits: 4.5, error: 0.0809, block: 32, short: q4_0, gguf: true,
   about: "llama.cpp; 4-bit integers, a scale for each 32"}
iq4_xs:
  {bits: 4.25, error: 0.0745, block: 256, short: iq4_xs, gguf: true,
   about: "llama.cpp; iq4_nl with 6-bit scales"}
q3_k:
  {bits: 3.4375, error: 0.144, block: 256, short: q3_k, gguf: true,
   about: "llama.cpp; 3-bit integers, a scale for each 16"}
q2_k:
  {bits: 2.625, error: 0.262, block: 256, short: q2_k, gguf: true,
   about: "llama.cpp; 2-bit integers, a scale and a minimum for each 16"}
