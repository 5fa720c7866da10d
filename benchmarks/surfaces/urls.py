from django.urls import path

from maintenance.metrics import MetricsView
from tests.harness.urls import urlpatterns as admin_urls

urlpatterns = [
    *admin_urls,
    path("metrics", MetricsView.as_view(permission="maintenance.view_task")),
]
