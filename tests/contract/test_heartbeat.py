import time

from maintenance.runtime import heartbeat


def test_hold_that_took_longer_than_its_ttl_to_get_is_renewed_before_its_body(transactional_db):
    def renew():
        time.sleep(0.2)  # Too slow for a background thread to finish before the assertion.
        return True

    renewal = heartbeat.Renewal("token", 60, "a test", renew, asked_at=time.monotonic() - 61)
    heartbeat.keep(renewal)
    try:
        assert renewal.safe_until > time.monotonic()
        assert not renewal.lost
    finally:
        heartbeat.let_go(renewal)
