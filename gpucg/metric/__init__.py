"""Learn the kernel: its geometry, its family and the ridge that suits it."""
