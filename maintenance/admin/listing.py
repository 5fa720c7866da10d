"""Search, filters and paging for Django's own list template, over rows that are no model's."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import urlencode

from django.contrib.admin.views.main import PAGE_VAR, SEARCH_VAR
from django.core.paginator import Paginator
from django.db.models import QuerySet
from django.http import HttpRequest

from .base import StatusAdmin

Row = TypeVar("Row")


@dataclass(frozen=True)
class Filter:
    title: str  # also its query parameter
    options: dict[str, str]  # labels by value
    template = "admin/filter.html"

    def choices(self, listing: "Listing") -> Iterator[dict[str, object]]:
        for value, display in {"": "All", **self.options}.items():
            yield {
                "selected": listing.params.get(self.title, "") == value,
                "query_string": listing.get_query_string({self.title: value}),
                "display": display,
            }


class Listing:
    """Has the attributes that `admin/change_list.html` reads from a `ChangeList`."""

    search_fields = show_full_result_count = has_filters = True
    show_all = can_show_all = False

    def __init__(
        self,
        admin: StatusAdmin,
        request: HttpRequest,
        rows: Sequence[Any] | QuerySet[Any],
        total: int,
        filters: list[Filter],
    ) -> None:
        self.opts, self.filter_specs, self.full_result_count = admin.opts, filters, total
        names = (SEARCH_VAR, *(spec.title for spec in filters))
        self.params = {name: value for name in names if (value := wanted(request, name))}
        self.query = self.params.get(SEARCH_VAR, "")
        self.has_active_filters = bool(self.params.keys() - {SEARCH_VAR})
        self.clear_all_filters_qs = self.get_query_string({spec.title: "" for spec in filters})

        self.paginator = Paginator(rows, admin.list_per_page)
        page = self.paginator.get_page(request.GET.get(PAGE_VAR))
        self.page_num, self.multi_page = page.number, page.has_other_pages()
        self.result_count, self.result_list = self.paginator.count, list(page)

    def get_query_string(self, changes: dict[str, Any]) -> str:
        params = self.params | changes
        return f"?{urlencode({name: value for name, value in params.items() if value})}"


def wanted(request: HttpRequest, parameter: str) -> str:
    return request.GET.get(parameter, "").replace("\x00", "")


def search_words(request: HttpRequest) -> list[str]:
    return wanted(request, SEARCH_VAR).split()


def searched(
    request: HttpRequest, rows: Iterable[Row], texts: Callable[[Row], Iterable[str]]
) -> list[Row]:
    """The rows that have every word of the search in one of their texts."""
    words = [word.casefold() for word in search_words(request)]
    return [row for row in rows if all(word in "\n".join(texts(row)).casefold() for word in words)]


def filtered(
    request: HttpRequest, rows: Iterable[Row], title: str, values: Callable[[Row], Collection[str]]
) -> list[Row]:
    value = wanted(request, title)
    return [row for row in rows if not value or value in values(row)]
