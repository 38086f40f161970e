"""The fit, stage by stage, and the policy that picks its solver."""
