"""Find modules that run in the wrong mode."""
