quant_stage:
  quant_modifiers:
    QuantizationModifier:
      config_groups:
        group_0:
          targets:
          - model.layers.0.mlp.down_proj
          - model.layers.1.self_attn.q_proj
          - model.layers.1.self_attn.k_proj
          - model.layers.1.self_attn.v_proj
          - model.layers.1.mlp.down_proj
          - model.layers.2.self_attn.q_proj
          - model.layers.2.self_attn.k_proj
          - model.layers.2.self_attn.v_proj
          - model.layers.2.mlp.gate_proj
          - model.layers.2.mlp.up_proj
          - model.layers.2.mlp.down_proj
          weights:
            num_bits: 8
            type: float
            symmetric: true
            strategy: channel
            dynamic: false
          input_activations:
            num_bits: 8
            type: float
            symmetric: true
            strategy: token
            dynamic: true
      ignore:
      - model.layers.0.self_attn.q_proj
      - model.layers.0.self_attn.k_proj
      - model.layers.0.self_attn.v_proj
      - model.layers.0.self_attn.o_proj
      - model.layers.0.mlp.gate_proj
      - model.layers.0.mlp.up_proj
      - model.layers.1.self_attn.o_proj
      - model.layers.1.mlp.gate_proj
      - model.layers.1.mlp.up_proj
      - model.layers.2.self_attn.o_proj
