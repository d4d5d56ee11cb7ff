"""The cheap tests of every step."""
