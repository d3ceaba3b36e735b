# What we know of llama.cpp's files.

# The families whose metadata we write ourselves, by transformers' model type.
#   architecture:      llama.cpp's name for it
#   interleaves_heads: llama.cpp rotates neighbouring outputs of q and k, where transformers
#                      rotates a head's two halves
#   requires:          settings that llama.cpp takes for granted
families:
  llama: &llama {architecture: llama, interleaves_heads: true}
  mistral: *llama
  mixtral: *llama
  qwen2: {architecture: qwen2}
  qwen3: {architecture: qwen3, requires: {attention_bias: false}}
  qwen2_moe:
    architecture: qwen2moe
    requires: {norm_topk_prob: false, decoder_sparse_step: 1, mlp_only_layers: []}
  qwen3_moe:
    architecture: qwen3moe
    requires:
      {attention_bias: false, norm_topk_prob: true, decoder_sparse_step: 1, mlp_only_layers: []}

# llama.cpp does not read how a byte-level tokenizer splits text into words. It has ways of its own,
# by name, and a tokenizer must split as one of these does.
#   steps:         the patterns of its tokenizer.json, in order. `digits` sets each digit apart, and
#                  `words` is GPT-2's pattern
#   whole_words:   a word that is a token is taken whole, whatever the merges say
#   normalizer:    one that the tokenizer may have, and llama.cpp goes without
pre_tokenizers:
  gpt-2: {steps: [words]}
  smollm: {steps: [digits, words]}
  llama-bpe:
    whole_words: true
    steps:
      - (?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+
  qwen2:
    normalizer: NFC
    steps:
      - (?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+
  tekken:
    whole_words: true
    steps:
      - '[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+'

# Tensors that llama-quantize leaves alone, and so do we.
never_quantised:
  ["*ffn_gate_inp*", "*_norm.weight", "*altup*", "*laurel*", "*per_layer_model_proj*",
   "*ssm_conv1d*", "*shortconv.conv.*", "position_embd.*", "token_types.*",
   "*time_mix_[wva][012].*", "*time_mix_g[12].*", "*time_mix_decay_w[12].*"]

# llama.cpp's usual name for a matrix of each role. These serve only where no file is in view, as in
# the policy editor. A routed expert's ends in _exps, and a shared one's in _shexp.
usual_names:
  {q: attn_q, k: attn_k, v: attn_v, qkv: attn_qkv, o: attn_output, gate: ffn_gate, up: ffn_up,
   gate_up: ffn_up, down: ffn_down, head: output, embedding: token_embd}

# The file type that a file is listed with, by the type that most of its weights have.
file_types:
  {bfloat16: BF16, q8_0: Q8_0, q6_k: Q6_K, q5_k: Q5_K_M, q5_0: Q5_0, q4_k: Q4_K_M, iq4_nl: IQ4_NL,
   q4_0: Q4_0, iq4_xs: IQ4_XS, q3_k: Q3_K_M, q2_k: Q2_K}

# Metadata that changes a model's output, by its key after the architecture's name. A file that is
# given to `eval` must agree with the model on each. The heads and the rotary embedding are compared
# in backends/model/llama_cpp/settings.py.
#   config:  its names in transformers' configs
#   default: what a file or a config means by 0, or by saying nothing
settings:
  block_count: {config: [num_hidden_layers]}
  embedding_length: {config: [hidden_size]}
  attention.layer_norm_rms_epsilon: &epsilon
    config: [rms_norm_eps, layer_norm_eps, layer_norm_epsilon, norm_eps, norm_epsilon]
  attention.layer_norm_epsilon: *epsilon
  attention.causal: {config: [is_causal], default: 1}
  attention.scale: {config: [attention_multiplier]}
  attention.clamp_kqv: {config: [clip_qkv], default: 0}
  attention.shared_kv_layers: {config: [num_kv_shared_layers], default: 0}
  attn_logit_softcapping: {config: [attn_logit_softcapping]}
  final_logit_softcapping: {config: [final_logit_softcapping], default: 0}
  embedding_scale: {config: [embedding_multiplier]}
  residual_scale: {config: [residual_multiplier], default: 1}
  logit_scale: {config: [logits_scaling, logit_scale], default: 1}
  use_parallel_residual: {config: [use_parallel_residual]}
  expert_used_count: {config: [num_experts_per_tok, top_k_experts]}
  expert_weights_scale: {config: [routed_scaling_factor], default: 1}
  expert_weights_norm: {config: [norm_topk_prob]}
  expert_group_count: {config: [n_group]}
  expert_group_used_count: {config: [topk_group]}

# Metadata that changes no output on text, or that the tensors' shapes already show. Any other that cannot
# be compared gets a warning.
harmless_settings:
  [context_length, vocab_size, "*feed_forward_length", expert_count, expert_shared_count,
   leading_dense_block_count, tensor_data_layout, "attention.*_lora_rank", "ssm.*", "shortconv.*",
   embedding_length_per_layer_input, full_attention_interval, "*recurrent_layers",
   interleave_moe_layer_step, rope.dimension_sections,
   rope.scaling.finetuned, rope.scaling.original_context_length]
