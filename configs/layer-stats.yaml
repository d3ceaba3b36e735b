# The nvdlfw_inspect config that is rewritten when the user gives none. BioNeMo's recipes look
# the sections up by these names.
example_fp8_tensor_stat_collection:
  enabled: true
  transformer_engine:
    LogFp8TensorStats:
      enabled: true
      tensors: [activation, weight, gradient]
      stats: [underflows%, mse]
      freq: 100
example_fp4_tensor_stat_collection:
  enabled: true
  transformer_engine:
    LogNvfp4TensorStats:
      enabled: true
      tensors: [activation, weight, gradient]
      stats: [underflows%, mse]
      freq: 100
