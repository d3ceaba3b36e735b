version: 1
about: modules.txt on ttnn
default: HiFi4
rules:
- match: layers.0.attn
  precision: LoFi
- match: layers.*.attn
  precision: HiFi2
- match: layers.*.mlp
  precision: HiFi2
