"""The solver. It sees products, never points, devices or ranks."""
