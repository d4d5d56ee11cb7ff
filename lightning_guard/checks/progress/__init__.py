"""Finds where a run hangs, and a loader that it waits for."""
