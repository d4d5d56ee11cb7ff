"""Run a step again and leave no trace."""
