"""What changes a run, on request."""
