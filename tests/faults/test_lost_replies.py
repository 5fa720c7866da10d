"""An operator's action commits, but the reply is lost, so the store tries it again."""

import pytest

from tests.faults.steps import assert_ran_once, park, start_holder
from tests.operator.command_tools import maintenance

pytestmark = pytest.mark.servers("redis-server")


def _act(arguments):
    from maintenance.models import Action

    before = Action.objects.count()
    return maintenance(*arguments), Action.objects.count() - before


def test_each_action_is_done_and_audited_once(make_site, proxy):
    site = make_site(database_options={"PORT": proxy.port})
    site.worker()
    holder = start_holder(site)
    waiter, unwanted = park(site), park(site, "rival")
    actions = {
        "Paused": ["pause", "--all", "--for", "1h"],
        "Resumed": ["resume", "--all"],
        "dropped 1 waiting call": ["forget", "rival"],
        "RESTORED CALLS": ["restored", "mark"],
        "Queued 1 call": ["restored", "run"],
        "Released": ["release", "heavy", "--fence", str(holder.fence)],
    }
    for lost, (said, arguments) in enumerate(actions.items(), 1):
        proxy.lose_reply_to_commit("INSERT INTO maintenance_action")
        done, records = site.call(_act, arguments)
        assert (done.code, said in done.out, records) == (0, True, 1), done
        assert proxy.replies_lost == lost
    assert_ran_once(site, waiter)
    assert site.state(unwanted) == "REVOKED"
