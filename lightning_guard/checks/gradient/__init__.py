"""Tests that a batch's gradient is the mean of its samples'."""
