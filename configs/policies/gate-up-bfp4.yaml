version: 1
about: Gate and up projections in bfp4, the rest in bfp8
default: HiFi2+fp32:w=bfp8
rules:
  - {match: "*.gate_*proj", precision: "LoFi:w=bfp4"}
  - {match: "*.up_proj", precision: "LoFi:w=bfp4"}
