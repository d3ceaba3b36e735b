# Models that the console offers before anything is downloaded. The first is the default.
presets:
  - {model: HuggingFaceTB/SmolLM2-135M-Instruct, bytes: 269060552, about: a small Llama}
  - {model: distilbert/distilgpt2, bytes: 352824413, about: the quickest to search}
  - {model: HuggingFaceTB/SmolLM2-360M-Instruct, bytes: 723674912, about: a larger Llama}
  - {model: facebook/esm2_t6_8M_UR50D, bytes: 31384292, about: proteins; needs a FASTA corpus}
  - {model: google/vit-base-patch16-224, bytes: 346293852, about: images; needs a folder of them}
  - {model: microsoft/resnet-50, bytes: 102482854, about: images; search it for ttnn}

# A matrix's role, by how its module's name ends. The first match wins; no match is "other".
roles:
  q: [q_proj, query, q_lin, wq]
  k: [k_proj, key, k_lin, wk]
  v: [v_proj, value, v_lin, wv]
  qkv: [qkv_proj, c_attn, query_key_value, Wqkv, wqkv, W_pack]
  o: [o_proj, out_proj, out_lin, attn.c_proj, attn.Wo, attention.wo, attention.output.dense,
      attention.dense, self_attention.dense, self_attn.dense]
  gate: [gate_proj, w1]
  up: [up_proj, w3, c_fc, fc1, fc_in, lin1, dense_h_to_4h, intermediate.dense]
  gate_up: [gate_up_proj, mlp.Wi, input_linear]
  down: [down_proj, w2, mlp.c_proj, mlp.Wo, fc2, fc_out, lin2, dense_4h_to_h, output.dense,
         output_linear]
  head: [lm_head, lm_head.dense, predictions.transform.dense, vocab_transform, head.dense,
         classifier]

# A matrix inside a module of one of these names belongs to a routed expert.
experts: [experts]

# Parameters inside a module of one of these names keep their format, for this reason.
# Outside language models, only routers do.
kept:
  a router: [router, gate, shared_expert_gate]
  not used to predict text:
    [pooler, contact_head, vision_tower, vision_model, visual, audio_tower, multi_modal_projector]
  read from outside its own module: [dt_proj]

# Where a model cannot be built, a tensor is no matmul's if the last part of its name (before any
# ".weight") matches one of these.
tables:
  a bias: ["*bias", "*bias_table"]
  an embedding: ["*embed", "*embedding", "*embeddings", "embed_tokens*", embed_positions, embed_in,
                 "*emb", wte, wpe, shared, "*_token", "*_tokens"]
