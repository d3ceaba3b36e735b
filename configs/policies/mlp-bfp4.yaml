version: 1
about: MLPs in bfp4, attention in bfp8
default: HiFi2+fp32:w=bfp8
rules:
  - {match: "*.mlp.*", precision: "LoFi:w=bfp4"}
