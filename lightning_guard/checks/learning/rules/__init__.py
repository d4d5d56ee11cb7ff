"""One file for each cause of the learning check, with its test, its sentence and its fix."""
