from django.apps import AppConfig


class ShopConfig(AppConfig):
    name = "project.shop"

    def ready(self) -> None:
        # The admin and the commands send tasks too, so every process needs the Celery app.
        import project.celery  # noqa: F401
