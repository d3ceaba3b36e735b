# Loaders that are known to read a compressed-tensors checkpoint wrongly, and to say nothing.
# A run warns of each entry that fits one of its weights. docs/rounding.md lists them all.
#   weights, activations: the weight's formats, by canonical name; any packed ones if left out
#   experts: true for routed experts alone, false for all other weights
#   in: globs on the model's class
#   stored_as: the dtypes of the source model for which it holds
#   option: what `vllm serve` needs, to run the checkpoint as it was measured

- loader: transformers 5.27
  weights: [nvfp4]
  experts: true
  fault: ignores the global scale of NVFP4 experts, and gives nonsense
  advice: load the checkpoint with vLLM

- loader: transformers 5.27
  in: [Gemma4*, GraniteMoe*, Qwen3VLMoe*]
  experts: true
  fault: does not load this model's packed experts, and gives nonsense
  advice: load the checkpoint with vLLM

- loader: transformers with compressed-tensors 0.21
  weights: [nvfp4]
  stored_as: [float16, float32]
  fault: unpacks NVFP4 to bf16, whatever the model's dtype
  advice: give from_pretrained dtype="bfloat16"

- loader: vLLM 0.36 on Blackwell cards
  weights: [mxfp4, mxfp8]
  activations: [bfloat16]
  experts: false
  fault: quantises the activations of MXFP4 and MXFP8 weights too, unless it is told not to
  advice: serve the checkpoint with --quantization-config.linear.activation null
  option: [--quantization-config.linear.activation, "null"]
