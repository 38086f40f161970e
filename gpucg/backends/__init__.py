"""Find the hardware, and choose the fastest engine that is accurate on the data."""
