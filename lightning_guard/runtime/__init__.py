"""Devices, ranks, and every use of a private torch or Lightning name."""
