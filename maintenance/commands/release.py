from argparse import ArgumentParser, Namespace

from django.core.management.base import CommandError

from maintenance.exceptions import OperationError
from maintenance.operations import actions
from maintenance.status.diagnosis import describe_holder
from maintenance.status.names import check_lease

from .base import Subcommand, add_operator_arguments, operator_from, readable_status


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

    def _list_holds(self, name: str) -> None:
        status = readable_status()
        check_lease(status, name)
        holders = [call for lease in status.leases if lease.name == name for call in lease.holders]
        if not holders:
            raise CommandError(f"Nobody holds {name!r}. Nothing was released.")
        for holder in holders:
            self.say(
                f"--fence {holder.hold.fence}: {describe_holder(name, holder, status.now or 0)}"
            )
