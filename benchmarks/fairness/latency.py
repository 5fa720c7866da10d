"""A relay on the loopback address that puts a database some way off."""

import socket
import threading
import time
from contextlib import contextmanager, suppress

HOST = "127.0.0.1"


@contextmanager
def delayed(address, seconds):
    """Yield a port that leads to `address`, and adds `seconds` to each round trip."""

    def accept():
        with suppress(OSError):
            while True:
                client, server = listener.accept()[0], socket.create_connection(address)
                for route in ((client, server, seconds), (server, client, 0)):
                    threading.Thread(target=_relay, args=route, daemon=True).start()

    with socket.create_server((HOST, 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)


def _relay(source, target, seconds):
    with source, suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 16):
            if seconds:
                time.sleep(seconds)
            target.sendall(data)
        target.shutdown(socket.SHUT_RDWR)
