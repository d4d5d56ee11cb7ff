"""Is each update the one that was meant?"""
