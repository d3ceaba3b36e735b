version: 1
about: A mixture's routed experts in bfp4, the rest in bfp8
default: HiFi2+fp32:w=bfp8
rules:
  - {match: "*.experts.*", precision: "LoFi:w=bfp4"}
