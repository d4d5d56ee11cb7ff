"""Choose the cause, and find its line."""
