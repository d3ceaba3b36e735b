version: 1
about: Pins attention to bfp8, so that a search lowers only the rest
default: HiFi2+fp32:w=bfp8
rules:
  - {match: "*att*n.*", precision: "HiFi2+fp32:w=bfp8"}
