"""Find the objects that hold memory."""
