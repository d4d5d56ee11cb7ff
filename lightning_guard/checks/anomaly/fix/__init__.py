"""Try the change that a hint suggests."""
