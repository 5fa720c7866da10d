from argparse import ArgumentParser, Namespace

from django.core.management.base import CommandError

from maintenance.exceptions import OperationError
from maintenance.operations import actions
from maintenance.status.diagnosis import describe_holder
from maintenance.status.names import check_lease
from maintenance.wording import plural

from .base import Subcommand, add_operator_arguments, operator_from, readable_status

_MOST_LISTED = 50


class Release(Subcommand):
    """Take a lease from its holder by force.

    The hold is named by its fence, which `status` shows, so a newer holder is never hit by mistake.
    The released work is told to stop within seconds, but may still be running beside the next
    holder. A dead holder needs no release: its hold expires after lease_ttl.

    example:
      maintenance release heavy --fence 1042 --reason "stuck on a dead NFS mount"
    """

    name = "release"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("lease", metavar="LEASE")
        parser.add_argument(
            "--fence", type=int, metavar="N", help="the hold to end; leave it out to list them"
        )
        add_operator_arguments(parser)

    def handle(self, options: Namespace) -> None:
        if options.fence is None:
            self._list_holds(options.lease)
            raise CommandError("Nothing was released. Name the hold with --fence.")
        with self.acting():
            self._release(options)

    def _release(self, options: Namespace) -> None:
        try:
            held = actions.release(options.lease, options.fence, operator_from(options))
        except OperationError:
            self._list_holds(options.lease)
            raise
        self.say(
            f"Released hold {held.hold.fence} of {options.lease!r}.",
            f"{held.task} may still be running on {held.hold.host} (pid {held.hold.pid}).",
        )
        if options.lease in held.shared:
            self.say("That hold was shared. The lease's other shared holders keep theirs.")

    def _list_holds(self, name: str) -> None:
        status = readable_status()
        check_lease(status, name)
        lease, now = next((x for x in status.leases if x.name == name), None), status.now or 0
        if not (lease and lease.holders):
            raise CommandError(f"Nobody holds {name!r}. Nothing was released.")
        for holder in lease.first_holders(_MOST_LISTED, now):
            self.say(f"--fence {holder.hold.fence}: {describe_holder(name, holder, now)}")
        if more := len(lease.holders[_MOST_LISTED:]):
            self.say(f"... and {plural(more, 'more hold')}; `status --format json` has them all.")
