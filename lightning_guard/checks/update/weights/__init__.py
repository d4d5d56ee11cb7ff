"""Follow the weights and their gradients from update to update."""
