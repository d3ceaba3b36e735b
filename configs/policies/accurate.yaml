version: 1
about: bf16 weights at full fidelity, as a reference
default: accurate
