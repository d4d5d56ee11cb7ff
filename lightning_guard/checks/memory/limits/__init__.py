"""How near a limit is, and when it will be reached."""
