"""Checkpoints that hold codes and scales, read as the values that those stand for.

`config` is what a checkpoint says of itself, `layouts` finds each matrix among its tensors, and
`tensors` decodes one. A quantised source and a checkpoint that `eval` is given are read alike.
"""
