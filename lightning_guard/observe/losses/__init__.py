"""The loss calls of a step, and what they show about whether the model learns."""
