"""One file for each cause of the update check, with its test, its sentence and its fix."""
