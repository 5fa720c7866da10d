"""Tells operators when a job turns bad, and when it recovers."""
