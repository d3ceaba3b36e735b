# The cases of `make vllm`. Every model type that transformers and vLLM's registry both know is
# checked, as is each entry of tests/cases/architectures.json, under the name shrunk-NAME.

# But for these, by the reason.
left_out:
  vLLM builds it only with CUDA's libraries: >
    flint
  vLLM needs its image processor, or cannot generate text with it: >
    aria granite_docling hunyuan_vl hy_v4_vl
  the emulator cannot run it, or transformers cannot on text alone: >
    blip-2 nemotron_h_omni shieldgemma2 youtu qwen2_5_omni_thinker qwen3_omni_moe_thinker
  vLLM does not load our tiny model of it, even unquantised: >
    cohere_compass cosmos3_edge inkling2 inkling2_loop inkling_text molmo2
    moss_transcribe_diarize olmo_hybrid param2moe qianfan_ocr sarvam_moe muse_glimmer
    shrunk-mamba hy_v4 deepseek_v4
  we have no tiny config that transformers builds and runs: >
    diffusion_gemma dory dots3_note dots3_note_text emu3 ernie4_5_vl_moe gemma3n granite4_vision
    inkling_mm_model muse_spark step3p7

# To the config that tiny.py makes. Many are keys that real checkpoints have, and vLLM needs.
changes:
  gemma4_text:
    {enable_moe_block: true, num_experts: 4, top_k_experts: 2, moe_intermediate_size: 128,
     attention_k_eq_v: true, global_head_dim: 64, num_global_key_value_heads: 2}
  kimi_linear:
    {mla_use_nope: true, first_k_dense_replace: 0, mlp_layer_types: [sparse, sparse, sparse],
     linear_attn_config:
      {kda_layers: [1, 2], full_attn_layers: [3], head_dim: 64, num_heads: 2,
       short_conv_kernel_size: 4}}
  mimo_v2_flash:
    {num_hidden_layers: 2, layer_types: [full_attention, sliding_attention],
     mlp_layer_types: [dense, sparse], hybrid_layer_pattern: [0, 1], moe_layer_freq: [0, 1],
     num_key_value_heads: 1, layernorm_epsilon: 1.0e-5, sliding_window_size: 128, swa_head_dim: 64,
     swa_num_attention_heads: 2, swa_num_key_value_heads: 2}
  minimax_m3_vl: {shared_intermediate_size: 256}
  hunyuan_v1_dense: {head_dim: 64}
  hunyuan_v1_moe: {head_dim: 64}
  lfm2_moe: {layer_types: [conv, full_attention]}
  mamba2: {num_heads: 4}
  nemotron: {num_key_value_heads: 2}
  zaya: {num_experts_per_tok: 1}
  granitemoehybrid: {layer_types: [mamba, attention]}
  molmo3: {adapter_config: {vision_feature_layer: [1, 0]}}
  qwen4_exp: &q4
    {indexer_n_heads: 2, indexer_kv_heads: 1, indexer_head_dim: 64, indexer_budget: 64,
     indexer_compress_ratio: 4, output_gate_type: sigmoid}
  qwen4_exp_text: *q4
  deepseek_v3: &biased {topk_method: noaux_tc}
  deepseek_v32: *biased
  glm4_moe_lite: {<<: *biased, first_k_dense_replace: 1}
  glm_moe_dsa: *biased
  sarvam_mla: *biased
  afmoe: {score_func: sigmoid, route_norm: true, n_group: 1, topk_group: 1}
  falcon: {multi_query: true, num_kv_heads: 1, ffn_hidden_size: 512}
  glm4_moe: {head_dim: 64}
  glm4v_moe: {head_dim: 128, use_qk_norm: false}
  glm5_next:
    {mhc: true, indexer_rope_interleave: true,
     mla_use_nope: true, scoring_func: sigmoid, topk_method: noaux_tc}
  hy_v3: {first_k_dense_replace: 1, expert_hidden_dim: 128, route_norm: true, qk_norm: true}
  lfm2: &lfm2
    {num_hidden_layers: 2, layer_types: [conv, full_attention], block_dim: 128, conv_dim: 128,
     block_auto_adjust_ff_dim: false}
  lfm2_vl: *lfm2
  longcat_flash: {mla_scale_q_lora: true, mla_scale_kv_lora: true, zero_expert_num: 0,
                  zero_expert_type: identity}
  minimax_m2: {rotary_dim: 64, scoring_func: sigmoid, use_routing_bias: true}
  qwen3_vl_moe: {norm_topk_prob: true}
  qwen4_moe: {output_gate_type: sigmoid}
  gemma4: {vision_config: {hidden_size: 64, num_hidden_layers: 1}}
  gemma4_unified: {vision_config: {mm_embed_dim: 128}}
  shrunk-deepseek_v3: *biased
  shrunk-gpt_oss:
    rope_parameters:
      {rope_type: yarn, rope_theta: 10000.0, factor: 4.0, beta_fast: 32.0, beta_slow: 1.0,
       original_max_position_embeddings: 128}
  deepseek_v2: {num_experts_per_tok: 2}
  ergo: {head_dim: 64}
  paddleocr_vl: {head_dim: 128}
  qwen2_vl: &one_head {num_attention_heads: 1, num_key_value_heads: 1}
  qwen2_5_vl: *one_head
  zamba2:
    {num_hidden_layers: 2, layers_block_type: [mamba, hybrid], hybrid_layer_ids: [1],
     attention_hidden_size: 256, attention_head_dim: 128, n_mamba_heads: 4, mamba_headdim: 64}

# Their experts are stored as one stack, which we take apart. These are also checked all in FP8.
stacked_experts: [gemma4_text, granitemoe, granitemoe_swa, granitemoeshared, llama4, qwen3_vl_moe]

# These are also checked in every format, rounded, and in two shards.
in_every_format:
  llama: {hidden_size: 256, head_dim: 128}
  qwen3_moe: {hidden_size: 256, head_dim: 128, moe_intermediate_size: 256, num_hidden_layers: 1}
  qwen3_5_text:
    {hidden_size: 256, head_dim: 128, linear_key_head_dim: 128, linear_value_head_dim: 128}

# Cases that we must refuse to export, with words of the reason.
refused:
  gpt2: Conv1D
  gpt-sw3: Conv1D
  shrunk-llama_odd: needs a multiple of 16
  zamba2: can set the format of none
