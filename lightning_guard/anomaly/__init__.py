"""Where a NaN came from, and why."""
