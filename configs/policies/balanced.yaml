version: 1
about: bf16 weights at HiFi2, where a ttnn port starts
default: balanced
