about: Models written in ttnn; a precision policy
extends: tt-xla
export: ttnn
high: HiFi2+fp32:w=bfp8
low: LoFi:w=bfp4
rest: HiFi2+fp32:w=bfp8
fixed_math: false
weights: [fp32, bf16, bfp8, bfp4]
activations: [fp32, bf16, bfp8, bfp4]
convolutions: true
modules_alone: true # a port asks its policy for each of them by name
assumes:
  weights: "[in, out], cast on the host by ttnn.from_torch"
groups: # no compiler fuses anything else
  - {name: experts, experts: fused, per: layer}
  - {name: qkv, roles: [q, k, v], per: parent}
