"""Whatever runs the training. Only this package and `cli` import Lightning."""
