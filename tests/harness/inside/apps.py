from django.apps import AppConfig


class InsideConfig(AppConfig):
    name = "tests.harness.inside"

    def ready(self):
        # What a real project does in its __init__.py.
        import tests.harness.inside.celery  # noqa: F401
