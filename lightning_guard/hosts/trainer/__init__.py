"""Lightning's Trainer as a host."""
