"""Throw-away sites with real workers and beat."""
