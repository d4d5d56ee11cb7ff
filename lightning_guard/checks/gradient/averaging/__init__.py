"""Test the mean over accumulated batches and over ranks."""
