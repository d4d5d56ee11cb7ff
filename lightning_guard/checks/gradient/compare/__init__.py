"""Compare the gradients of probes."""
