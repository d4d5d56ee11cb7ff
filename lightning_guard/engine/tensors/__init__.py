"""Measure tensors of any layout."""
