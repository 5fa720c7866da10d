"""Celery's `auth` serializer, with which a worker accepts nothing unsigned."""

from datetime import UTC, datetime, timedelta

import celery
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.e2e.replay.differential import TASKS, Comparison
from tests.e2e.replay.steps import send_traced, tick
from tests.e2e.steps import lease_held

CASES = ["json", "gzip", "properties", "expires", "retry", "chain", "chord header"]


def signing_settings(folder):
    key, now = rsa.generate_private_key(65537, 2048), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "site")])
    day, pem = timedelta(days=1), serialization.Encoding.PEM
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    (folder / "site.pem").write_bytes(certificate.sign(key, hashes.SHA256()).public_bytes(pem))
    (folder / "site.key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return {
        "CELERY_SECURITY_KEY": str(folder / "site.key"),
        "CELERY_SECURITY_CERTIFICATE": str(folder / "site.pem"),
        "CELERY_SECURITY_CERT_STORE": str(folder / "*.pem"),
        "CELERY_TASK_SERIALIZER": "auth",
        "CELERY_EVENT_SERIALIZER": "auth",
        "CELERY_ACCEPT_CONTENT": ["auth"],
        "CELERY_RESULT_ACCEPT_CONTENT": ["json"],
    }


@pytest.mark.skipif(celery.VERSION < (5, 5), reason="Celery 5.4 cannot load a certificate store")
def test_signed_calls_are_replayed_and_signed_ticks_are_twins(new_site, tmp_path):
    site = new_site(TASKS, settings=signing_settings(tmp_path))
    site.worker(concurrency=2)
    comparison = Comparison(site, CASES)
    for case in CASES:
        comparison.assert_same(case)

    with lease_held(site):
        first, second = (send_traced(site, "job", [7], **tick()) for _ in range(2))
    site.wait_for_state(second, "SUCCESS")
    assert site.wait_for_event("task_revoked", id=first)["args"] == [7]
