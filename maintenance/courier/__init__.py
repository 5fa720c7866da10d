"""Carries parked calls between the database and Celery's broker and result backend."""
