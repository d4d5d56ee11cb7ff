"""transformers' Trainer as a loop that we watch. Nothing here imports transformers."""
