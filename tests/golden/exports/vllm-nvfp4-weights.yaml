quant_stage:
  quant_modifiers:
    QuantizationModifier:
      config_groups:
        group_0:
          targets:
          - model.layers.0.self_attn.q_proj
          - model.layers.0.self_attn.k_proj
          - model.layers.0.self_attn.v_proj
          - model.layers.0.mlp.down_proj
          - model.layers.1.mlp.gate_proj
          - model.layers.1.mlp.up_proj
          - model.layers.2.self_attn.o_proj
          weights:
            num_bits: 4
            type: float
            symmetric: true
            strategy: tensor_group
            dynamic: false
            group_size: 16
            scale_dtype: torch.float8_e4m3fn
            zp_dtype: torch.float8_e4m3fn
      ignore:
      - model.layers.0.self_attn.o_proj
      - model.layers.0.mlp.gate_proj
      - model.layers.0.mlp.up_proj
      - model.layers.1.self_attn.q_proj
      - model.layers.1.self_attn.k_proj
      - model.layers.1.self_attn.v_proj
      - model.layers.1.self_attn.o_proj
      - model.layers.1.mlp.down_proj
      - model.layers.2.self_attn.q_proj
      - model.layers.2.self_attn.k_proj
      - model.layers.2.self_attn.v_proj
      - model.layers.2.mlp.gate_proj
      - model.layers.2.mlp.up_proj
      - model.layers.2.mlp.down_proj
      - lm_head
