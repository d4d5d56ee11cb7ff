"""What all checks and hosts share."""
