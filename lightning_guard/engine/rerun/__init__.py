"""Record a step, and run it again without a trace."""
