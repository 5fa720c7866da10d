"""The SQL and connection options that differ between the databases."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from django.core.exceptions import ImproperlyConfigured

#: The server ends a transaction that has been idle this long, so a frozen process stalls no one.
IDLE_SECONDS = 3
_LOCK_SECONDS = 10
_NETWORK_SECONDS = 15
_CONNECT_SECONDS = 5
_JOINED_LENGTH = f"group_concat_max_len = {2**22}"
POSTGRESQL_SETTINGS = (
    f"idle_in_transaction_session_timeout = {IDLE_SECONDS * 1000}",
    f"lock_timeout = {_LOCK_SECONDS * 1000}",
    # Until a backlog has been analyzed, the planner would read all of it to find its first rows.
    "enable_bitmapscan = off",
)


@dataclass(frozen=True, kw_only=True)
class Dialect:
    clock: str  # seconds since the epoch, at the moment of evaluation
    begin: tuple[str, ...]
    commit: tuple[str, ...] = ("COMMIT",)
    on_connect: tuple[str, ...] = ()
    row_lock: str = " FOR UPDATE"
    on_conflict: str = "ON CONFLICT ({key}) DO UPDATE SET"
    proposed: str = "excluded.{column}"
    #: A query for what identifies the physical table `maintenance_installation`, and for when it
    #: was made if a replica's identity differs. SQLite keeps nothing that a restore changes.
    table_identity: str = ""
    #: Finds the different tasks by jumping through their index, without reading every run.
    tasks_with_runs: str = (
        "WITH RECURSIVE found (task) AS (SELECT MIN(task) FROM maintenance_run UNION ALL "
        "SELECT (SELECT MIN(task) FROM maintenance_run WHERE task > found.task) FROM found "
        "WHERE task IS NOT NULL) SELECT task FROM found WHERE task IS NOT NULL"
    )
    #: An aggregate: a group's times in microseconds, with commas between them.
    joined_microseconds: str
    #: Begins a query that has such an aggregate.
    select_long_texts: str = "SELECT"
    #: A write transaction locks the whole database, so finer locks gain nothing.
    single_writer: bool = False
    #: The project's OPTIONS override the default options, and the forced ones override both.
    default_options: Mapping[str, object] = field(default_factory=dict)
    forced_options: Mapping[str, object] = field(default_factory=dict)


DIALECTS = {
    "postgresql": Dialect(
        clock="date_part('epoch', clock_timestamp())",
        joined_microseconds="string_agg(({} * 1e6)::bigint::text, ',')",
        # Fresh servers repeat each other's object ids. Only a replica shares the system identifier.
        table_identity=(
            "SELECT system_identifier || '/' || oid || '/' || "
            "'maintenance_installation'::regclass::oid AS identity, NULL AS created_at "
            "FROM pg_control_system(), pg_database WHERE datname = current_database()"
        ),
        # SET LOCAL, because PgBouncer may give the session to another client after the commit.
        begin=(
            "BEGIN ISOLATION LEVEL READ COMMITTED",
            *(f"SET LOCAL {setting}" for setting in POSTGRESQL_SETTINGS),
        ),
        default_options={
            "connect_timeout": _CONNECT_SECONDS,
            "tcp_user_timeout": _NETWORK_SECONDS * 1000,
            "keepalives_idle": 5,
            "keepalives_interval": 5,
        },
        forced_options={"pool": None, "server_side_binding": False},
    ),
    "mysql": Dialect(
        clock="TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) / 1e6",
        tasks_with_runs="SELECT DISTINCT task FROM maintenance_run",
        joined_microseconds="GROUP_CONCAT(CAST({} * 1e6 AS SIGNED))",
        # A longer text would be cut off in silence. The first comment is MariaDB's way to say it.
        select_long_texts=(
            f"/*M! SET STATEMENT {_JOINED_LENGTH} FOR */ SELECT /*+ SET_VAR({_JOINED_LENGTH}) */"
        ),
        table_identity=(
            "SELECT CONCAT(table_schema, '/', UNIX_TIMESTAMP(create_time)) AS identity, "
            "UNIX_TIMESTAMP(create_time) AS created_at FROM information_schema.tables "
            "WHERE table_schema = DATABASE() AND table_name = 'maintenance_installation'"
        ),
        # MySQL has no timeout for idle transactions alone.
        begin=(f"SET SESSION wait_timeout = {IDLE_SECONDS}", "BEGIN"),
        commit=("COMMIT", "SET SESSION wait_timeout = DEFAULT"),
        # Both are below the read timeout, so the server never runs a statement we have given up on.
        on_connect=(
            f"SET SESSION innodb_lock_wait_timeout = {_LOCK_SECONDS}",
            f"SET SESSION lock_wait_timeout = {_LOCK_SECONDS}",
        ),
        on_conflict="ON DUPLICATE KEY UPDATE",
        proposed="VALUES({column})",
        default_options={
            "connect_timeout": _CONNECT_SECONDS,
            "read_timeout": _NETWORK_SECONDS,
            "write_timeout": _NETWORK_SECONDS,
        },
        forced_options={"isolation_level": "read committed", "charset": "utf8mb4"},
    ),
    "sqlite": Dialect(
        clock="(julianday('now') - 2440587.5) * 86400.0",
        joined_microseconds="group_concat(CAST({} * 1e6 + 0.5 AS INTEGER))",
        begin=("BEGIN IMMEDIATE",),
        row_lock="",
        single_writer=True,
    ),
}


def dialect_of(vendor: str) -> Dialect:
    if vendor not in DIALECTS:
        raise ImproperlyConfigured(
            f"Leases need PostgreSQL, MySQL, MariaDB or SQLite, and this database is {vendor}."
        )
    return DIALECTS[vendor]
