"""Owns the database, and turns each decision of the rules into one transaction."""
