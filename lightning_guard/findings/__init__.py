"""A finding, and its one way out: policy, terminal, file and loggers."""
