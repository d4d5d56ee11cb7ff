"""See the ops of a rerun, each with its line."""
