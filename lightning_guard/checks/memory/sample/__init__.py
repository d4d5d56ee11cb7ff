"""Take readings of the processes."""
