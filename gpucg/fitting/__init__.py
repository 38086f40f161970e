"""From settings and data to a model."""
