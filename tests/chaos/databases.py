"""The database servers that a run can use. Each notes parkings and drops by itself.

A worker that is killed at the commit could not.
"""

from contextlib import closing, suppress

import psycopg

from tests.faults import servers

#: By the trigger's name: when it fires.
_TRIGGERS = {
    "arrived": ("INSERT", "NEW.stage <> 'running' AND NEW.has_message"),
    "stepped_aside": ("UPDATE", "OLD.stage = 'running' AND NEW.stage <> 'running'"),
    "dropped": ("UPDATE", "OLD.stage <> 'dropped' AND NEW.stage = 'dropped'"),
    "suspended": ("UPDATE", "NEW.stage = 'suspended' AND NEW.has_message"),
}
_TABLE = (
    "CREATE TABLE chaos_parked"
    " (task text, task_id text, call_id text, stage text, at double precision)"
)
_NOTE = "INSERT INTO chaos_parked VALUES (NEW.task, NEW.task_id, NEW.id, NEW.stage, {now});"


class PostgreSQL(servers.PostgreSQL):
    errors = (psycopg.OperationalError,)

    def note_parkings(self, database):
        note = _NOTE.format(now="date_part('epoch', clock_timestamp())")
        body = f"$$ BEGIN {note} RETURN NULL; END $$"
        function = f"CREATE FUNCTION chaos_note() RETURNS trigger LANGUAGE plpgsql AS {body}"
        statements = [_TABLE, function]
        statements += [
            f"CREATE TRIGGER chaos_{name} AFTER {event} ON maintenance_call"
            f" FOR EACH ROW WHEN ({condition}) EXECUTE FUNCTION chaos_note()"
            for name, (event, condition) in _TRIGGERS.items()
        ]
        self.query(";".join(statements), database=database)


class MariaDB(servers.MariaDB):
    @property
    def errors(self):
        import MySQLdb  # Needs a compiler, so it is installed only where MySQL is tested.

        return (MySQLdb.OperationalError,)

    def query(self, sql, params=None, *, database="mysql"):
        import MySQLdb

        login = {"host": servers.HOST, "port": self.port, "user": "root", "database": database}
        with closing(MySQLdb.connect(**login, autocommit=True)) as connection:
            cursor = connection.cursor()
            cursor.execute(sql, params)
            return list(cursor.fetchall())

    def drop_connections(self, database):
        sql = "SELECT id FROM information_schema.processlist WHERE db = %s"
        for (connection,) in self.query(sql, [database]):
            with suppress(*self.errors):  # It has closed since.
                self.query(f"KILL {connection}")

    def note_parkings(self, database):
        self.query(_TABLE, database=database)
        note = _NOTE.format(now="UNIX_TIMESTAMP(SYSDATE(6))")
        for name, (event, condition) in _TRIGGERS.items():
            self.query(
                f"CREATE TRIGGER chaos_{name} AFTER {event} ON maintenance_call"
                f" FOR EACH ROW IF {condition} THEN {note} END IF",
                database=database,
            )


DATABASES = {"postgresql": PostgreSQL, "mariadb": MariaDB}
