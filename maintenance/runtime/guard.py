"""A name and its options, as the maker of calls."""

import os
import secrets
from dataclasses import dataclass
from typing import Any

from maintenance.options import Options
from maintenance.rules.limits import storable
from maintenance.rules.records import Call
from maintenance.rules.spec import Spec


@dataclass(frozen=True, slots=True)
class Guard:
    spec: Spec
    options: Options

    def call(
        self, call_id: str, lease_set: tuple[str, ...], host: str, lineage: str = "", **fields: Any
    ) -> Call:
        return Call(
            id=call_id,
            task=self.spec.name,
            lease_set=lease_set,
            max_wait=self.options.max_wait,
            max_hold=self.options.max_hold,
            lease_ttl=self.options.lease_ttl,
            start_window=self.spec.start_window,
            token=(lineage + secrets.token_hex(16))[:32],
            host=storable(host),
            pid=os.getpid(),
            **fields,
        )
