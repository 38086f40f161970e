"""The Krylov iteration. It sees products and stopping rules, never points, devices or ranks."""
