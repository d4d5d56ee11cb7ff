"""Save what a step can change, and put it back."""
