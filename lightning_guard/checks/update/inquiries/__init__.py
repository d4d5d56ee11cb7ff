"""Questions about one optimizer that only a traced step can answer."""
