"""What keeps XLA from rewriting an operation, and what adapts a kernel to its platform."""
