"""Tests whether the model learns, and whether it learns the right thing."""
