"""A django-tenants project: its tenant model and its one task."""
