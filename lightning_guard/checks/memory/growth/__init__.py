"""Detect steady growth, and choose its cause."""
