"""Tells operators when a task turns bad, and when it recovers."""
