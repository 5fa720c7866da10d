"""What every table shares.

Times are `FloatField`s of seconds since the epoch, so neither `USE_TZ` nor a server's time zone can
change their meaning. Lists and dicts are JSON in `TextField`s, which read alike on every database.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

from django.db import models
from django.db.backends.base.base import BaseDatabaseWrapper

from maintenance.conf import database_alias
from maintenance.rules.limits import NAME_LENGTH

_Row = TypeVar("_Row", bound=models.Model)
if TYPE_CHECKING:
    _CharField = models.CharField[Any, Any]
    _TextField = models.TextField[Any, Any]
else:
    _CharField = models.CharField
    _TextField = models.TextField


def _exact(parameters: Any, connection: BaseDatabaseWrapper) -> Any:
    """Compare code point by code point. MySQL's default ignores case, accents and padding."""
    if connection.vendor != "mysql":
        return parameters
    mariadb = getattr(connection, "mysql_is_mariadb", False)
    return {**parameters, "collation": "utf8mb4_nopad_bin" if mariadb else "utf8mb4_0900_bin"}


class NameField(_CharField):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{"max_length": NAME_LENGTH, **kwargs})

    def db_parameters(self, connection: BaseDatabaseWrapper) -> Any:
        return _exact(super().db_parameters(connection), connection)


class ExactTextField(_TextField):
    def db_parameters(self, connection: BaseDatabaseWrapper) -> Any:
        return _exact(super().db_parameters(connection), connection)


class LeaseDatabaseManager(models.Manager[_Row]):
    """Reads from the database that leases are written to, never from a replica."""

    def get_queryset(self) -> models.QuerySet[_Row]:
        return super().get_queryset().using(self._db or database_alias())


class Table(models.Model):
    objects: ClassVar[LeaseDatabaseManager[Self]] = LeaseDatabaseManager()

    class Meta:
        abstract = True
        default_permissions: ClassVar[Sequence[str]] = ()
