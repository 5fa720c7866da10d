from celery import shared_task
from django.db import connection


@shared_task(name="connection_id")
def connection_id():
    function = "CONNECTION_ID" if connection.vendor == "mysql" else "pg_backend_pid"
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT {function}()")
        return cursor.fetchone()[0]
