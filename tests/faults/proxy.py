"""A network between a worker and a private server, with ways to fail."""

import socket
import threading
from contextlib import suppress

from tests.faults.servers import HOST


class Proxy:
    def __init__(self, server_port):
        self._server_port = server_port
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        self.replies_lost = 0
        self._connected = threading.Event()
        self._connected.set()
        self._doomed_statement = None
        self._sockets = []

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.reconnect()
        _hang_up(self._listener, *self._sockets)
        for each in (self._listener, *self._sockets):
            each.close()

    def cut_off(self):
        """Let nothing through and refuse nothing, so that clients hang."""
        self._connected.clear()

    def reconnect(self):
        self._connected.set()

    def lose_reply_to_commit(self, statement):
        """Let the next transaction that has this statement commit, and hang up on its client."""
        self._doomed_statement = statement.encode()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self._sockets.append(client)
                try:
                    server = socket.create_connection((HOST, self._server_port))
                except OSError:
                    _hang_up(client)
                    continue
                self._sockets.append(server)
                committing = threading.Event()
                for relay in (self._relay_requests, self._relay_replies):
                    arguments = [client, server, committing]
                    threading.Thread(target=relay, args=arguments, daemon=True).start()

    def _relay_requests(self, client, server, committing):
        doomed = False
        with suppress(OSError):
            for data in self._received(client):
                if self._doomed_statement and self._doomed_statement in data:
                    doomed, self._doomed_statement = True, None
                if doomed and b"COMMIT\0" in data:
                    committing.set()
                server.sendall(data)
        _hang_up(client, server)

    def _relay_replies(self, client, server, committing):
        with suppress(OSError):
            for data in self._received(server):
                if not committing.is_set():
                    client.sendall(data)
                elif b"COMMIT\0" in data:
                    self.replies_lost += 1
                    break
        _hang_up(client, server)

    def _received(self, source):
        while data := source.recv(1 << 20):
            self._connected.wait()
            yield data


def _hang_up(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
