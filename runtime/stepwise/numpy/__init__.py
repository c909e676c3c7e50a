"""Float32 kernels written in numpy."""
