import json
from typing import Any

from django.core.management.base import BaseCommand, CommandParser

from maintenance import chores
from maintenance.status import read_status
from maintenance.worker.sweeping import sweep_calls


class Command(BaseCommand):
    help = "Inspect and operate guarded tasks."

    def add_arguments(self, parser: CommandParser) -> None:
        verbs = parser.add_subparsers(dest="verb", required=True)
        verbs.add_parser("status").add_argument("--format", choices=["json"], default="json")
        verbs.add_parser("sweep")

    def handle(self, *_: Any, **options: Any) -> None:
        if options["verb"] == "sweep":
            sweep_calls()
            chores.run_all()
        else:
            self.stdout.write(json.dumps(read_status().as_json(), indent=2))
