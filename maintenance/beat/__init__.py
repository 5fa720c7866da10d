"""The django-celery-beat adapter."""
