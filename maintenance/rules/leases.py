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


class _NoName(str):
    """The type of what `shared` was wrongly given. It is refused later, where its task is known."""

    __slots__ = ()


def shared(name: str) -> str:
    """In `lease`: hold it together with other shared holders, and never beside a plain one."""
    return Shared(name) if isinstance(name, str) else _NoName(type(name).__name__)


class Leases(NamedTuple):
    names: tuple[str, ...] = ()  # sorted
    shared: tuple[str, ...] = ()  # those of them that are held shared


def listed(leases: Any) -> tuple[str, ...]:
    """One name or several, as they were given."""
    if not isinstance(leases, list | tuple | set | frozenset):
        return (_checked(leases),)
    if len(leases) > LEASES_PER_CALL:
        raise LimitError(
            f"The call asks for {len(leases):,} leases; the limit is {LEASES_PER_CALL} per call."
        )
    if not leases:
        raise ValueError("The list of leases is empty.")
    return tuple(sorted(map(_checked, leases)))


def _checked(name: object) -> str:
    if isinstance(name, _NoName):
        raise TypeError(f"shared() takes one lease name, not {name}.")
    return checked_name(name, "shared lease name" if isinstance(name, Shared) else "lease name")


def listed_once(leases: Any) -> tuple[str, ...]:
    """Lease names as the user wrote them, where a repeat is a mistake."""
    names = listed(leases)
    if repeated := [name for name in names if names.count(name) > 1]:
        name = str.__str__(repeated[0])
        kinds = {isinstance(other, Shared) for other in repeated if other == name}
        how = "both shared and plain" if len(kinds) > 1 else "more than once"
        raise ValueError(f"lease lists {name!r} {how}, but a call takes each lease once.")
    return names


def leases_of(leases: Any) -> Leases:
    """Two templates may fill to one name. If either is plain, so is the lease."""
    given = listed(leases)
    names = tuple(dict.fromkeys(map(str.__str__, given)))
    plain = {name for name in given if not isinstance(name, Shared)}
    return Leases(names, tuple(name for name in names if name not in plain))
