"""Rerun the step on chosen samples, under chosen conditions."""
