"""What happens in a run, measured for the rules of any check."""
