"""The leases that a call asks for, each either plain or shared."""

from typing import Any, NamedTuple

from .limits import LEASES_PER_CALL, LimitError, checked_name


class Shared(str):
    """A lease name, or a template for one, that is to be held shared."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"shared({super().__repr__()})"

    def format_map(self, values: Any) -> "Shared":
        return Shared(super().format_map(values))


def shared(name: str) -> str:
    """In `lease`: hold it together with other shared holders, and never beside a plain one."""
    if not isinstance(name, str):
        raise TypeError(f"shared() takes one lease name, not {type(name).__name__}.")
    return Shared(name)


class Leases(NamedTuple):
    names: tuple[str, ...] = ()  # sorted
    shared: tuple[str, ...] = ()  # those of them that are held shared


def listed(leases: Any) -> tuple[str, ...]:
    """One name or several, as they were given."""
    if not isinstance(leases, list | tuple | set | frozenset):
        return (checked_name(leases, "lease name"),)
    if len(leases) > LEASES_PER_CALL:
        raise LimitError(
            f"The call asks for {len(leases):,} leases; the limit is {LEASES_PER_CALL} per call."
        )
    if not leases:
        raise ValueError("The list of leases is empty.")
    return tuple(sorted(checked_name(name, "lease name") for name in leases))


def listed_once(leases: Any) -> tuple[str, ...]:
    """Lease names as the user wrote them, where a repeat is a mistake."""
    names = listed(leases)
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(
            f"lease lists {str(repeated[0])!r} more than once, but a call takes each lease once."
        )
    return names


def leases_of(leases: Any) -> Leases:
    """Two templates may fill to one name. If either is plain, so is the lease."""
    given = listed(leases)
    names = tuple(dict.fromkeys(map(str.__str__, given)))
    plain = {name for name in given if not isinstance(name, Shared)}
    return Leases(names, tuple(name for name in names if name not in plain))
