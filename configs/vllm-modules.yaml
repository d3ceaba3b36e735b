# How vLLM's modules differ from those of transformers. `in` lists globs on the model's class.

# Modules of one parent that vLLM loads as one, so that they must share a format. An entry applies
# where all its `parts` are present, and takes those of `also` that are. The first to apply wins.
# `irregular` marks parts other than those that vLLM looks for in a recipe.
merged:
  - {name: in_proj_qkvbfg_a, parts: [q_proj, k_proj, v_proj, b_proj, f_a_proj, g_a_proj],
     in: [Glm5Next*]}
  - {name: in_proj_qkvgfab, parts: [q_proj, k_proj, v_proj, b_proj, f_a_proj], also: [g_proj]}
  - {name: in_proj_qkvgfab, parts: [q_proj, k_proj, v_proj, b_proj, forget_gate.f_a_proj],
     also: [g_proj], irregular: true}
  - {name: in_proj_qkvz, parts: [q_proj, k_proj, v_proj, g_proj], in: [OlmoHybrid*]}
  - {name: qkvb_proj, parts: [q_proj, k_proj, v_proj, b_proj], in: [BailingMoeV3*]}
  - {name: qkv_gate_proj, parts: [q_proj, k_proj, v_proj, output_gate_proj]}
  - {name: qkv_gate_proj, parts: [q_proj, k_proj, v_proj, gate_proj], in: [Beam*]}
  - {name: qkg_proj, parts: [q_proj, k_proj, g_proj], in: [Ricursive*]}
  - {name: qkv_proj, parts: [q_proj, k_proj, v_proj]}
  - {name: qk_proj, parts: [q_proj, k_proj], in: [K2Horizon*]}
  - {name: qkv_proj, parts: [q_proj, k_proj], irregular: true} # keys serve as values too
  - {name: qkv_proj, parts: [q_proj], in: [Gemma3n*, Gemma4*], irregular: true} # shared keys
  - {name: qkv_proj, parts: [query, key, value]}
  - {name: qkv, parts: [q, k, v]}
  - {name: merged_qkv, parts: [wq, wk, wv]}
  - {name: qkvr, parts: [wq_du, wk_dv, wv_dv, wr_du]}
  - {name: kv_proj, parts: [k_proj, v_proj]}
  - {name: kv_proj, parts: [key_proj, value_proj]}
  # Latent attention, and the indexers of sparse attention.
  - {name: fused_qkv_a_g_proj, parts: [q_a_proj, kv_a_proj_with_mqa, g_proj], in: [KimiK3*]}
  - {name: fused_qkv_a_proj, parts: [q_a_proj, kv_a_proj_with_mqa], in: [Longcat*], irregular: true}
  - {name: fused_qkv_a_proj, parts: [q_a_proj, kv_a_proj_with_mqa], also: [g_proj]}
  - {name: fused_qkv_a_proj, parts: [wq_a, wkv_a_with_mqa]}
  - {name: fused_wqa_wkv, parts: [q_a_proj, kv_proj], irregular: true}
  - {name: fused_wqa_wkv, parts: [wq_a, wkv]}
  - {name: fused_wkv_wgate, parts: [kv_proj, gate_proj]}
  - {name: fused_wkv_wgate, parts: [wkv, wgate]}
  - {name: wk_weights_proj, parts: [wk, weights_proj]}
  # Gated delta nets.
  - {name: in_proj_qkvz, parts: [in_proj_qkv, in_proj_z]}
  - {name: in_proj_ba, parts: [in_proj_b, in_proj_a]}
  # MLPs.
  - {name: gate_up_proj, parts: [gate_proj, up_proj]}
  - {name: w13, parts: [w1, w3], in: [Lfm*]}
  - {name: gate_up_proj, parts: [w1, w3]}
  - {name: fc13, parts: [fc1, fc3]}
  - {name: merged_proj, parts: [gate_proj, dense_h_to_4h]}
  - {name: input_mix_weight_down_block_inject, parts: [input_mix_weight_down, block_inject_weight]}

# Parts of a parameter's name that vLLM 0.26, which tt-xla's plugin runs on, spells otherwise.
renamed:
  - {from: model.language_model, to: language_model.model}
  - {from: model.embed_vision, to: embed_vision}
  - {from: model.embed_audio, to: embed_audio}
  - {from: lm_head, to: language_model.lm_head, in: ["*ForConditionalGeneration"]}
  - {from: lm_head, to: embed_out, in: [GPTNeoXFor*]}
  - {from: altup_projections, to: self_decoder.altup_projections}
  - {from: per_layer_model_projection, to: self_decoder.per_layer_model_projection, in: [Gemma3n*]}
  - {from: block_sparse_moe.router, to: block_sparse_moe.gate}
  - {from: mlp, to: block_sparse_moe, in: [Mixtral*, Phimoe*, MiniMaxM2*]}
  - {from: self_attn, to: attn, in: [GptOss*]}
  - {from: experts.gate_up_proj, to: experts.routed_experts.w13_weight}
  - {from: experts.up_proj, to: experts.routed_experts.w13_weight}
  - {from: experts.down_proj, to: experts.routed_experts.w2_weight}

# The rest is of vLLM 0.36, and `make vllm` holds it against that.

# Parts of a module's name that vLLM spells otherwise when it looks for the module's format.
# {layer} is the number of its layer, and {beyond} that plus the number of layers.
matched_as:
  - {from: mamba, to: mixer, in: [GraniteMoeHybrid*]}
  - {from: "layers.{layer}.mamba", to: "{beyond}.mixer", in: [FalconH1*]}
  - {from: self_attn, to: "", in: [FalconH1*]}
  - {from: altup_projections, to: self_decoder.altup_projections, in: [Gemma3n*]}
  - {from: per_layer_model_projection, to: self_decoder.per_layer_model_projection, in: [Gemma3n*]}
  - {from: shared_experts, to: shared_expert, in: [Laguna*]}
  - {from: forget_gate, to: "", in: [KimiLinear*]}
  - {from: conv, to: short_conv, in: [Lfm*]}
  - {from: self_attn.g_proj, to: self_attn.gate_proj, in: [Lfm3*]}
  - {from: model.language_model, to: model, in: [MiniMaxM3*, Molmo*, PaddleOCRVL*, PaliGemma*]}
  - {from: mlp.shared_experts, to: block_sparse_moe.shared_experts, in: [KimiLinear*, MiniMaxM3*]}
  - {from: model.language_model, to: language.model, in: [Lfm2Vl*]}

# Modules, by how their names end, that cannot be packed for vLLM.
unquantised:
  # It reads or rearranges their weights itself.
  - {modules: [altup.*], in: [Gemma3n*]}
  - {modules: [query_key_value], in: [Bloom*]}
  # It builds them with no format, or looks for that under a name that is not theirs.
  - {modules: [indexer.wk, indexer.weights_proj]}
  - {modules: ["*hyper_connection*"], in: [Qwen4*]}
  - {modules: [q_a_proj], in: [MiniCPM3*]}
  - {modules: [qkv_proj.*], in: [Zaya*]}
  - {modules: ["*"], in: [Zamba2*]}
  # If it has any format, vLLM merges it with q, k and v, and takes theirs.
  - {modules: [indexer.index_qk_proj], in: [Qwen4*]}
  # The checkpoint does not hold them as modules of their own.
  - {modules: [shared_experts.*], in: [Ergo*]}
  - {modules: [q_proj, k_proj, v_proj], in: [Param2Moe*, SarvamMoe*]}
  - {modules: [q_proj, k_proj, v_proj, gate_proj, up_proj], in: [HrmText*, Molmo*]}

# Models whose experts vLLM does not load from compressed-tensors' format.
no_packed_experts: {in: [Aria*, Ergo*, GptOss*, GraniteMoeHybrid*, Inkling*, Zaya*]}

# The activations that experts of a format must have. Other formats may have any.
expert_activations:
  fp8_tensor: [fp8_tensor]
  fp8_row: [fp8_row]
  fp8_block: [fp8_block]
  mxfp8: [mxfp8] # it would load them with bf16 activations, but quantises those all the same

# How tensor parallelism splits modules that have no role in configs/models.yaml.
split:
  output: [q_b_proj, kv_b_proj, g_proj, in_proj, in_proj_qkv, in_proj_z, in_proj_b, in_proj_a,
           in_proj_qkvz, in_proj_ba, linear_left]
  input: [linear_right]
