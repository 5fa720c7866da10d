"""Servers of a test's own on loopback, which it is free to stop, crash and restart."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import psycopg
import redis

from tests.harness import Process, wait_until

HOST = "127.0.0.1"
# PostgreSQL and PgBouncer refuse to run as root.
UNPRIVILEGED = {"user": "nobody"} if os.geteuid() == 0 else {}


def free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def find_program(name):
    # Debian keeps these off the PATH.
    versions = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    places = [os.environ["PATH"], "/usr/sbin", *map(str, versions)]
    if not (path := shutil.which(name, path=os.pathsep.join(places))):
        raise FileNotFoundError(f"{name} is not installed.")
    return path


class Server:
    """Running inside `with`. It keeps its port and its data across restarts."""

    crash_signal = signal.SIGKILL
    #: The environment of its next start, if not this process's own.
    env = None

    def __enter__(self):
        self.port = free_port()
        self.directory = Path(tempfile.mkdtemp(prefix="maintenance-server-"))
        self.process = None
        try:
            if UNPRIVILEGED:
                shutil.chown(self.directory, **UNPRIVILEGED)
            self.prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info):
        self.crash()
        shutil.rmtree(self.directory)

    @property
    def running(self):
        return bool(self.process and self.process.running)

    def prepare(self):
        """Write whatever the first start needs."""

    def start(self):
        if self.running:
            return
        name, log = type(self).__name__, self.directory / "server.log"
        options = {"cwd": self.directory, "env": self.env, **UNPRIVILEGED}
        self.process = Process(name, self.command(), log, **options)
        wait_until(self.answers, f"{name} to answer", explain=self.process.describe)

    def crash(self):
        if self.running:
            self.process.signal(self.crash_signal)
            self.process.wait()


class PostgreSQL(Server):
    # An immediate shutdown: unlike SIGKILL it also ends the backends, and frees shared memory.
    crash_signal = signal.SIGQUIT

    def __init__(self, **configuration):
        # Without fsync a commit still survives the server's crash, though not the machine's.
        self.configuration = {"fsync": "off", "unix_socket_directories": "", **configuration}

    @property
    def url(self):
        return f"postgres://postgres@{HOST}:{self.port}/postgres"

    def prepare(self):
        options = ["--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync", "-U", "postgres"]
        command = [find_program("initdb"), *options, "data"]
        subprocess.run(command, capture_output=True, check=True, cwd=self.directory, **UNPRIVILEGED)

    def command(self):
        values = {"listen_addresses": HOST, "port": self.port, **self.configuration}
        return [find_program("postgres"), "-D", "data", *(f"--{k}={v}" for k, v in values.items())]

    def answers(self):
        try:
            return self.query("SELECT 1")
        except psycopg.OperationalError:
            return False

    def query(self, sql, params=None, *, database="postgres"):
        with psycopg.connect(self.url, dbname=database, autocommit=True) as connection:
            cursor = connection.execute(sql, params)
            return cursor.fetchall() if cursor.description else []

    def connections_to(self, database):
        sql = "SELECT pid FROM pg_stat_activity WHERE datname = %s AND client_port IS NOT NULL"
        return [pid for (pid,) in self.query(sql, [database])]

    def drop_connections(self, database):
        sql = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s"
        self.query(sql, [database])


class MariaDB(Server):
    dump_program = "mariadb-dump"

    @property
    def url(self):
        return f"mysql://root@{HOST}:{self.port}/mysql"

    @property
    def options(self):
        return ["--no-defaults", f"--datadir={self.directory}/data", "--innodb-log-file-size=8M"]

    def prepare(self):
        root = "--auth-root-authentication-method=normal"
        command = [find_program("mariadb-install-db"), *self.options, root, "--skip-test-db"]
        subprocess.run(command, capture_output=True, check=True, cwd=self.directory, **UNPRIVILEGED)

    def command(self):
        network = [f"--bind-address={HOST}", f"--port={self.port}", "--socket=server.sock"]
        return [find_program("mariadbd"), *self.options, *network]

    def answers(self):
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0


class MySQL(MariaDB):
    def __init__(self, prefix):
        self.programs = Path(prefix, "bin")
        self.dump_program = str(self.programs / "mysqldump")

    def prepare(self):
        command = [self.programs / "mysqld", *self.options, "--initialize-insecure"]
        subprocess.run(command, capture_output=True, check=True, cwd=self.directory, **UNPRIVILEGED)

    def command(self):
        return [self.programs / "mysqld", *super().command()[1:], "--mysqlx=OFF"]


class Redis(Server):
    """Its append-only file outlives a crash, so only a flush loses messages."""

    @property
    def url(self):
        return f"redis://{HOST}:{self.port}/0"

    @property
    def results_url(self):
        """A place for results that a flush of the broker leaves alone."""
        return f"redis://{HOST}:{self.port}/1"

    def command(self):
        durability = ["--save", "", "--appendonly", "yes", "--appendfsync", "no"]
        return [find_program("redis-server"), "--bind", HOST, "--port", str(self.port), *durability]

    def client(self, url=None):
        return redis.Redis.from_url(url or self.url)

    def answers(self):
        try:
            with self.client() as client:
                return client.ping()
        except redis.ConnectionError:
            return False


class PgBouncer(Server):
    """Transaction pooling over two server connections, so that clients do have to share them."""

    def __init__(self, postgresql):
        self.postgresql = postgresql

    def prepare(self):
        (self.directory / "pgbouncer.ini").write_text(
            f"[databases]\n* = host={HOST} port={self.postgresql.port} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 2\n"
            "server_round_robin = 1\n"
        )

    def command(self):
        return [find_program("pgbouncer"), "pgbouncer.ini"]

    def answers(self):
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0
