"""Use the installed package from a stock site's `manage.py shell`, and print what happened."""

import json
from concurrent.futures import ThreadPoolExecutor

from celery import shared_task
from django.contrib import admin
from django.contrib.auth.models import User
from django.test import Client
from django.urls import reverse

import maintenance


@shared_task(base=maintenance.LeasedTask, name="backup", lease="heavy")
def backup():
    return "backed up"


first_result = backup()
# Another thread, because a call under its own thread's hold would run within that hold.
with maintenance.hold("heavy", name="deploy"), ThreadPoolExecutor() as pool:
    refusal = pool.submit(backup).exception()

client = Client(headers={"host": "localhost"})
client.force_login(User.objects.create_superuser("operator"))
pages = [
    client.get(reverse(f"admin:maintenance_{model._meta.model_name}_changelist"), follow=True)
    for model in admin.site._registry
    if model._meta.app_label == "maintenance"
]

report = {
    "package": maintenance.__file__,
    "first_result": first_result,
    "refusal": type(refusal).__name__,
    "page_statuses": [page.status_code for page in pages],
    "admin_shows_backup": any(b"backup" in page.content for page in pages),
}
print(json.dumps(report))
