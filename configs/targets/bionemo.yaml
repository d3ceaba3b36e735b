about: BioNeMo on Transformer Engine; FP8 and FP4 layer lists
export: bionemo
high: HiFi4+fp32:w=fp8_tensor:a=fp8_tensor
low: HiFi4+fp32:w=nvfp4:a=nvfp4
fixed_math: true
block_axis: input
weights: [bf16, fp8_tensor, fp8_block, mxfp8, nvfp4]
activations: [same]
whole_blocks: true
nvfp4_tiles: true # so that the forward and the backward pass see the same weights
groups:
  - {name: layer, per: layer}
assumes:
  fp8_config.fp8_recipe: DelayedScaling, unless the export names another
  fp4_config.fp4_recipe: NVFP4BlockScaling
settings:
  # FP8 formats other than the recipes' own, which scales each tensor.
  fp8_recipes:
    fp8_block: transformer_engine.common.recipe.Float8BlockScaling
    mxfp8: transformer_engine.common.recipe.MXFP8BlockScaling
