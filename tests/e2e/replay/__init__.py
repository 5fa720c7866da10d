"""Waiting changes when a call runs, and nothing else about it."""
