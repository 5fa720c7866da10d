"""What the app has on record. These functions run inside a site."""


def counts():
    from maintenance.models import Call, Deferral, PastStreak, Run

    return {
        "calls": Call.objects.count(),
        "successes": Run.objects.filter(result="succeeded").count(),
        "streaks": Deferral.objects.count() + PastStreak.objects.count(),
    }
