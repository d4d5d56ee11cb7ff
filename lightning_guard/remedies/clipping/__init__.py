"""Exact clipping of sparse and dense gradients."""
