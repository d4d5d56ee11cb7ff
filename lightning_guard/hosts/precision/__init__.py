"""Our clipping inside a Trainer's precision plugin."""
