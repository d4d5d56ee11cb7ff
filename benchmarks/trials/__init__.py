"""The parts of `hardware.py`."""
