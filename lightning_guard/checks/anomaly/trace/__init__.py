"""Follow values through a rerun."""
