"""glibc's `pow` and `powf`, under their public name."""

from refimpl.arith.libm.glibc_pow import pow, powf

__all__ = ["pow", "powf"]
