"""Find workers and ranks that repeat each other."""
