"""A stand-in for llama-bench, on a device where only q4_0 is faster than q8_0."""

import json
import sys
from itertools import pairwise

import gguf

SECONDS_AN_ELEMENT = {"Q8_0": 1e-8, "Q4_0": 0.5e-8, "F32": 0.0}
SLOW = 1.2e-8

files = [value for flag, value in pairwise(sys.argv) if flag == "--model"]
for file in files:
    tensors = gguf.GGUFReader(file).tensors
    seconds = sum(SECONDS_AN_ELEMENT.get(t.tensor_type.name, SLOW) * t.n_elements for t in tensors)
    print(json.dumps({"n_prompt": 0, "avg_ts": float(1 / seconds)}))
