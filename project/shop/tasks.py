"""The shop's heavy jobs. They pause between units of work, to be slow enough to watch."""

import logging
import random
import time
from datetime import timedelta

from celery import shared_task
from django.conf import settings
from django.core.management import call_command
from django.db.models import Sum
from django.utils import timezone

from maintenance import LeasedTask, current_hold
from project.shop.models import Product, Sale

logger = logging.getLogger(__name__)

TILLS = 10
INVOICES = {"acme": 240, "globex": 60, "initech": 40}  # by tenant
KEEP_SALES = timedelta(minutes=5)


@shared_task(base=LeasedTask, name="sync", lease="heavy", max_wait=15)
def sync() -> None:
    """Fetch new sales from each till, and drop old ones."""
    products = list(Product.objects.all())
    fetched = sum(len(Sale.objects.bulk_create(read_till(products))) for _ in range(TILLS))
    Sale.objects.filter(sold_at__lt=timezone.now() - KEEP_SALES).delete()
    logger.info("shop: sync fetched %d sales", fetched)


@shared_task(base=LeasedTask, name="summary", lease="heavy", max_wait=15)
def summary() -> None:
    """Total each product's recent sales."""
    totals = Sale.objects.values_list("product").annotate(units=Sum("quantity"))
    for product_id, units in totals:
        Product.objects.filter(pk=product_id).update(units_sold=units)
        time.sleep(0.05)
    logger.info("shop: summary totalled %d products", len(totals))


# The queue is fair: with its rivals' max_wait the backup would wait for one turn, and there would
# be no streak to watch. Eight seconds more lets them go first for about that long.
@shared_task(base=LeasedTask, name="backup", lease="heavy", max_wait=23)
def backup() -> None:
    """Dump the shop's tables. No sync may change them meanwhile."""
    target = settings.DATA_DIR / "backup.json.gz"
    call_command("dumpdata", "shop", output=str(target), verbosity=0)
    logger.info("shop: backup wrote %d bytes to %s", target.stat().st_size, target.name)


@shared_task(base=LeasedTask, name="reindex", lease="heavy", max_wait=15, time_slice=2)
def reindex() -> None:
    """Rebuild each product's search terms, stepping aside whenever its time slice is used."""
    hold = current_hold()
    if hold.cursor:
        logger.info("shop: reindex resumed after product %d", hold.cursor)
    else:
        logger.info("shop: reindex started")
    for product in Product.objects.filter(pk__gt=hold.cursor or 0).order_by("pk"):
        words = product.name.lower().split()
        prefixes = {word[:length] for word in words for length in range(2, len(word) + 1)}
        product.search_terms = " ".join(sorted(prefixes))
        product.save(update_fields=["search_terms"])
        time.sleep(0.12)
        hold.checkpoint(product.pk)
    logger.info("shop: reindex finished")


@shared_task(
    base=LeasedTask, name="invoice", lease="billing", max_wait=120, time_slice=10, stall_after=15
)
def invoice(tenant: str) -> None:
    """Send a tenant's invoices. Each tenant's schedule is a job, and they take turns."""
    hold, total = current_hold(), INVOICES[tenant]
    for sent in range((hold.cursor or 0) + 1, total + 1):
        time.sleep(0.25)
        hold.checkpoint(sent, done=sent, total=total)
    if tenant == "initech":  # one failing job among healthy ones
        hold.fail("the billing address is missing")
    logger.info("shop: invoice went through %d invoices", total)


def read_till(products: list[Product]) -> list[Sale]:
    """Simulate a slow till that reports a few sales."""
    time.sleep(0.17)
    return [
        Sale(product=product, quantity=random.randint(1, 5), sold_at=timezone.now())  # noqa: S311
        for product in random.sample(products, k=min(8, len(products)))
    ]
