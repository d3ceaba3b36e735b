version: 1
about: Tiny-Decoder on ttnn
default: HiFi2+fp32:w=bfp8
rules:
- match: model.layers.0.self_attn.q_proj
  precision: LoFi:w=bfp4
- match: model.layers.0.self_attn.k_proj
  precision: LoFi:w=bfp4
- match: model.layers.0.self_attn.v_proj
  precision: LoFi:w=bfp4
- match: model.layers.0.mlp.up_proj
  precision: LoFi:w=bfp4
- match: model.layers.1.self_attn.o_proj
  precision: LoFi:w=bfp4
- match: model.layers.1.mlp.down_proj
  precision: LoFi:w=bfp4
- match: model.layers.2.mlp.gate_proj
  precision: LoFi:w=bfp4
- match: lm_head
  precision: LoFi:w=bfp4
