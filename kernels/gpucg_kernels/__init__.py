"""Kernel formulas, and the engines that multiply by a kernel matrix without storing it."""
