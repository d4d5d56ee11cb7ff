"""Says why memory grows and what holds it."""
