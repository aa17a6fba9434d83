"""The HTTP API of a loaded run, and its review page."""
