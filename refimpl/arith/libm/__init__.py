"""The functions of glibc's and NVIDIA's math libraries, rounding by rounding."""
