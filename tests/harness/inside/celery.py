from django.conf import settings
from django.utils.module_loading import import_string

app = import_string(getattr(settings, "SITE_APP_CLASS", "celery.Celery"))("site")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.set_default()
