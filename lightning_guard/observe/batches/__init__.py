"""What the workers and the ranks deliver."""
