"""Real threads and sleeps, also where gevent has replaced them."""

import sys
import threading
from collections.abc import Callable
from importlib import import_module
from typing import Any


def under_gevent() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return bool(monkey and monkey.is_module_patched("threading"))


def original(module: str, name: str) -> Any:
    if under_gevent():
        return sys.modules["gevent.monkey"].get_original(module, name)
    return getattr(import_module(module), name)


def start_thread(target: Callable[[], None], name: str) -> None:
    if under_gevent():
        original("_thread", "start_new_thread")(target, ())
    else:
        threading.Thread(target=target, name=name, daemon=True).start()
