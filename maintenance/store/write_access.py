"""Finds out, without writing or locking, whether the database would refuse our writes."""

import os
import re
from pathlib import Path

from django.apps import apps

from .session import Session

_MYSQL_SWITCHES = "'super_read_only', 'innodb_read_only', 'transaction_read_only', 'tx_read_only'"


def refusal(session: Session) -> str:
    """Why no task could start, or nothing if writes would be accepted."""
    probe = {"postgresql": _postgresql, "mysql": _mysql, "sqlite": _sqlite}
    cause = probe[session.connection.vendor](session)
    return cause and f"the database would refuse writes, as {cause}"


def _postgresql(session: Session) -> str:
    # Given a list of privileges, the function would be content with any one of them.
    granted = " AND ".join(
        f"has_table_privilege(oid, '{verb}')" for verb in ("INSERT", "UPDATE", "DELETE")
    )
    ((replica, read_only, denied),) = session.select(
        "SELECT pg_is_in_recovery(), current_setting('transaction_read_only') = 'on', "
        "(SELECT MIN(relname::text) FROM pg_class WHERE oid IN (SELECT to_regclass(name) "
        f"FROM unnest(%s::text[]) name) AND NOT ({granted}))",
        "{" + ",".join(_tables()) + "}",
    )
    if replica:
        return "it is a replica"
    if read_only:
        return "its transactions are read-only"
    return f"this user may not write to {denied}" if denied else ""


def _mysql(session: Session) -> str:
    variables = session.select(
        f"SHOW VARIABLES WHERE variable_name IN ('read_only', {_MYSQL_SWITCHES})"
    )
    switched_on = {name for name, value in variables if value != "OFF"}
    grants = "\n".join(grant for (grant,) in session.select("SHOW GRANTS"))
    mariadb = session.connection.mysql_is_mariadb  # type: ignore[attr-defined]
    exempting = "READ_ONLY ADMIN" if mariadb else "SUPER|CONNECTION_ADMIN"
    if re.search(rf"\b(ALL PRIVILEGES|{exempting})\b.* ON \*\.\*", grants):
        switched_on.discard("read_only")
    if switched_on:
        return f"{min(switched_on)} is on"
    # Only the columns show a table's effective privileges, and DELETE is not among those.
    denied = session.select(
        "SELECT MIN(table_name) FROM information_schema.columns WHERE table_schema = DATABASE() "
        "AND table_name IN %s AND privileges NOT LIKE %s",
        *(_tables(), "%insert%update%"),
    )[0][0]
    if denied:
        return f"this user may not write to {denied}"
    deletable = re.findall(
        r"\b(?:ALL PRIVILEGES|DELETE)\b(?! HISTORY).* ON [`\"]?(.+?)[`\"]?\.", grants
    )
    name = session.connection.settings_dict["NAME"]
    return "" if any(_covers(found, name) for found in deletable) else "this user may not delete"


def _covers(granted: str, database: str) -> bool:
    """A grant names its databases as LIKE does."""
    wildcards = {"*": ".*", "%": ".*", "_": "."}
    parts = (wildcards.get(part, re.escape(part[-1])) for part in re.findall(r"\\?.", granted))
    return bool(re.fullmatch("".join(parts), database, re.IGNORECASE))


def _sqlite(session: Session) -> str:
    ((file, query_only),) = session.select(
        "SELECT file, query_only FROM pragma_database_list, pragma_query_only WHERE name = 'main'"
    )
    address = str(session.connection.settings_dict["NAME"])
    if query_only or re.search(r"^file:.*[?&](mode=ro|immutable=1)\b", address):
        return "it is opened read-only"
    if file and not os.access(file, os.W_OK):
        return "its file is read-only"
    if file and not os.access(Path(file).parent, os.W_OK):
        return "its journal's folder is read-only"
    return ""


def _tables() -> tuple[str, ...]:
    stored = apps.get_app_config("maintenance").get_models()
    return tuple(model._meta.db_table for model in stored if not model._meta.proxy)
