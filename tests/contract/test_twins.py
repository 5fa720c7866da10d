import pytest

from maintenance.status.current import read_status
from maintenance.status.diagnosis import diagnose


def waiting_after(stage, *ticks):
    """How many of these ticks still wait."""
    backup = stage.task("backup", lambda x=1, *more, **options: None)
    stage.start(stage.task("sync"))
    sent = [stage.tick(backup, *tick.pop("args", ()), **tick) for tick in ticks]
    return [tick.state for tick in sent].count("DEFERRED")


def diagnosis():
    status = read_status()
    return " ".join(diagnose(status, status.task("backup")))


@pytest.mark.parametrize(
    ("one", "other", "twins"),
    [
        ({"args": [2]}, {"kwargs": {"x": 2}}, True),
        ({"args": [1]}, {}, True),
        ({"kwargs": {"a": 1, "b": 2}}, {"kwargs": {"b": 2, "a": 1}}, True),
        ({"args": [{"a": 1, "b": 2}]}, {"args": [{"b": 2, "a": 1}]}, True),
        ({"args": [True]}, {}, False),
        ({"args": ["2"]}, {"args": [2]}, False),
        ({"args": [1, 2]}, {"args": [1, 3]}, False),
    ],
)
def test_arguments_are_compared_as_bound(stage, one, other, twins):
    assert waiting_after(stage, dict(one), dict(other)) == (1 if twins else 2)


@pytest.mark.parametrize(
    "header",
    ["traceparent", "sentry-trace", "scout_task_start", "run_at", "X-Signature", "body_hmac"],
)
def test_tracing_timing_and_signing_headers_do_not_count(stage, header):
    assert waiting_after(stage, *({"headers": {header: n}} for n in range(3))) == 1


def test_the_order_of_keys_within_a_header_does_not_count(stage):
    values = [{"id": 1, "name": "north"}, {"name": "north", "id": 1}]
    assert waiting_after(stage, *({"headers": {"tenant": value}} for value in values)) == 1


def test_ignore_headers_adds_patterns_and_leaves_tenants_apart(stage, settings):
    settings.MAINTENANCE = {"IGNORE_HEADERS": ["acme-*"]}
    ticks = ({"headers": {"Acme-Sent": n, "tenant": n % 2}} for n in range(6))
    assert waiting_after(stage, *ticks) == 2


def test_the_diagnosis_names_the_header_that_keeps_ticks_apart(stage):
    ticks = ({"headers": {"acme-sent": f"s3cret{n}", "run_at": n, "site": 1}} for n in range(3))
    assert waiting_after(stage, *ticks) == 3
    assert "`backup schedule` pile up, because they differ in the header `acme-sent` and" in (
        diagnosis()
    )
    assert "s3cret" not in diagnosis()


def test_the_diagnosis_blames_no_header_when_arguments_differ_too(stage):
    assert waiting_after(stage, *({"args": [n], "headers": {"h": n}} for n in range(3))) == 3
    assert "pile up" not in diagnosis()
