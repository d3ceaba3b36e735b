"""The warm tuning worker, and the interface that puts a Triton kernel in it."""

from mpconsole.backends.autotune.kernel import Case, Kernel

__all__ = ["Case", "Kernel"]
