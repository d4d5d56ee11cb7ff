"""A loop that the user writes, with or without Fabric, as a host."""
