"""Where the values of some parameters go in a step, and how far their gradients come back."""
