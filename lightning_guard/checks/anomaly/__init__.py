"""Finds NaN, Inf and spikes, and where they come from."""
