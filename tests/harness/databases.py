"""Uniquely named databases, created empty or as a copy, on any supported server."""

import shutil
import tempfile
import uuid
from contextlib import closing, contextmanager
from pathlib import Path

import dj_database_url
import psycopg


def new_database(url):
    """Return a database, not yet created, on the server that `url` names."""
    name = f"maintenance_site_{uuid.uuid4().hex[:12]}"
    if url.startswith("sqlite"):
        return SQLiteDatabase(name)
    kind = MySQLDatabase if url.startswith("mysql") else PostgreSQLDatabase
    return kind(name, dj_database_url.parse(url))


class SQLiteDatabase:
    def __init__(self, name):
        self.path = Path(tempfile.gettempdir(), f"{name}.sqlite3")
        self.settings = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(self.path)}

    def exists(self):
        return self.path.exists()

    def create(self, template=None):
        if template:
            shutil.copy(template.path, self.path)
        else:
            self.path.touch()

    def drop(self):
        for path in self.path.parent.glob(f"{self.path.name}*"):
            path.unlink()


class ServerDatabase:
    def __init__(self, name, server):
        self.name = name
        self.server = server
        self.settings = {**server, "NAME": name}

    def login(self):
        values = {key.lower(): self.server[key] for key in ("HOST", "PORT", "USER", "PASSWORD")}
        return {key: value for key, value in values.items() if value}


class PostgreSQLDatabase(ServerDatabase):
    def exists(self):
        with self.connect() as server:
            found = server.execute("SELECT 1 FROM pg_database WHERE datname = %s", [self.name])
            return bool(found.rowcount)

    def create(self, template=None):
        with self.connect() as server:
            source = template.name if template else "DEFAULT"
            server.execute(f"CREATE DATABASE {self.name} TEMPLATE {source}")

    def drop(self):
        with self.connect() as server:
            server.execute(f"DROP DATABASE IF EXISTS {self.name} WITH (FORCE)")

    def connect(self):
        database = self.server["NAME"] or "postgres"
        return psycopg.connect(**self.login(), dbname=database, autocommit=True, connect_timeout=10)


class MySQLDatabase(ServerDatabase):
    def exists(self):
        with self.cursor() as cursor:
            return bool(cursor.execute("SHOW DATABASES LIKE %s", [self.name]))

    def create(self, template=None):
        with self.cursor() as cursor:
            cursor.execute(f"CREATE DATABASE {self.name} CHARACTER SET utf8mb4")
            if not template:
                return
            cursor.execute(f"USE {self.name}")
            cursor.execute("SET foreign_key_checks = 0")
            cursor.execute(f"SHOW TABLES FROM {template.name}")
            for (table,) in cursor.fetchall():
                # CREATE TABLE ... LIKE would leave out the foreign keys.
                cursor.execute(f"SHOW CREATE TABLE {template.name}.`{table}`")
                cursor.execute(cursor.fetchone()[1])
                cursor.execute(f"INSERT INTO `{table}` SELECT * FROM {template.name}.`{table}`")

    def drop(self):
        with self.cursor() as cursor:
            cursor.execute(f"DROP DATABASE IF EXISTS {self.name}")

    @contextmanager
    def cursor(self):
        import MySQLdb  # Needs a compiler, so it is installed only where MySQL is tested.

        with closing(MySQLdb.connect(**self.login(), autocommit=True, charset="utf8mb4")) as server:
            yield server.cursor()
