"""The reruns that find a cause."""
