"""Batch jobs: from a YAML file to a model, predictions and a report."""
