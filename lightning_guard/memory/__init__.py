"""Why memory grows, and what holds it."""
