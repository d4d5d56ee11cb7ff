"""See the calls of one step, to find the line."""
