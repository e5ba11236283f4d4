"""Runs the sm_90 machine code of PyTorch's fused optimizers without a GPU."""
