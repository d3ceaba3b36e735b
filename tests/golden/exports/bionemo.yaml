# @package _global_
fp8_config: {enabled: true}
fp4_config: {enabled: true}
fp8_layers: [2, 3]
fp4_layers: [1]
config_kwargs:
  layer_precision: [fp4, fp8, fp8]
