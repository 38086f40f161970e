"""Rows, weights and folds."""
