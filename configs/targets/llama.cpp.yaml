about: llama.cpp; a GGUF file
export: llama.cpp
levels: [q8_0, q6_k, q5_k, q5_0, q4_k, iq4_nl, q4_0, iq4_xs, q3_k, q2_k]
high: q8_0
low: q4_0 # what is scored: any tensor that can be quantised can have it
rest: q8_0 # of a tensor whose width the first level does not fit
fixed_math: true
block_axis: input
weights: [bf16, q8_0, q6_k, q5_k, q5_0, q4_k, iq4_nl, q4_0, iq4_xs, q3_k, q2_k]
activations: [bf16]
assumes: {cache-type-k: f16, cache-type-v: f16}
