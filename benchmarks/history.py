"""What the app has on record. These functions run inside a site."""

from django.apps import apps


def counts():
    from maintenance.models import Call, Deferral, PastStreak, Run

    return {
        "calls": Call.objects.count(),
        "successes": Run.objects.filter(result="succeeded").count(),
        "streaks": Deferral.objects.count() + PastStreak.objects.count(),
    }


def live_rows():
    """Return the number of rows in all of the app's tables but the history of runs."""
    models = apps.get_app_config("maintenance").get_models()
    return sum(m.objects.count() for m in models if not (m._meta.proxy or m.__name__ == "Run"))
