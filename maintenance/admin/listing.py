"""Search, filters and paging for Django's own list template, over rows that are no model's."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeVar

from django.contrib.admin import ShowFacets, SimpleListFilter
from django.contrib.admin.views.main import SEARCH_VAR, ChangeList
from django.core.paginator import Paginator
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse

from maintenance.status.current import Status
from maintenance.wording import label

from .base import StatusAdmin
from .search import Search

Row = TypeVar("Row")
#: By title, which is also the query parameter: each option's label, by value.
Filters = dict[str, dict[str, str]]
#: By title: the values under which a row is found.
Facets = dict[str, Callable[[Row], Collection[str]]]
#: A filter offers the most common values. The search finds the others.
_MOST_OPTIONS = 15


def render_list(
    admin: StatusAdmin,
    request: HttpRequest,
    status: Status,
    template: str,
    *,
    rows: Sequence[Any] | QuerySet[Any],
    total: int,
    filters: Filters,
    shown_as: Callable[[Any], object] = lambda row: row,
    context: dict[str, Any] | None = None,
) -> HttpResponse:
    """`rows` are searched and filtered already, out of `total`. `shown_as` maps those on the page.

    The page comes from Django's own list view, so a project's or a theme's templates find
    everything in the context, and on the `ChangeList`, that they would for any model.
    """

    class Listing(ChangeList):
        def get_queryset(self, request: HttpRequest, *_: Any, **__: Any) -> QuerySet[Any]:
            self.filter_specs = [_Filter(request, admin, *spec) for spec in filters.items()]
            self.has_filters = True
            self.has_active_filters = any(wanted(request, title) for title in filters)
            self.clear_all_filters_qs = self.get_query_string(remove=list(filters))
            return self.root_queryset.none()

        def get_results(self, request: HttpRequest) -> None:
            self.paginator = Paginator(rows, admin.list_per_page)
            page = self.paginator.get_page(self.page_num)
            self.page_num, self.multi_page = page.number, page.has_other_pages()
            self.result_list, self.result_count = list(map(shown_as, page)), self.paginator.count
            self.full_result_count, self.show_full_result_count = total, True
            self.show_all = self.can_show_all = self.show_admin_actions = False

    class ListAdmin(StatusAdmin):
        change_list_template = f"admin/maintenance/{template}.html"
        actions = None
        list_display = ()  # our templates draw the table
        search_fields = ("pk",)  # any field makes the search box appear
        show_facets = ShowFacets.NEVER

        def get_changelist(self, request: HttpRequest, **_: Any) -> type[ChangeList]:
            return Listing

    context = admin.context(status) | (context or {})
    return ListAdmin(admin.model, admin.admin_site).changelist_view(request, context)


class _Filter(SimpleListFilter):
    def __init__(
        self, request: HttpRequest, admin: StatusAdmin, title: str, options: dict[str, str]
    ) -> None:
        self.title = self.parameter_name = title
        self._options = options
        chosen: Any = {title: [value]} if (value := wanted(request, title)) else {}
        super().__init__(request, chosen, admin.model, admin)

    def lookups(self, *_: Any, **__: Any) -> list[tuple[str, str]]:
        return list(self._options.items())


def wanted(request: HttpRequest, parameter: str) -> str:
    return request.GET.get(parameter, "").replace("\x00", "")


def search_in(request: HttpRequest) -> Search:
    return Search(wanted(request, SEARCH_VAR))


def searched(
    request: HttpRequest, rows: Iterable[Row], texts: Callable[[Row], Iterable[str]]
) -> list[Row]:
    search = search_in(request)
    return [row for row in rows if not search or search.matches(texts(row))]


def faceted(
    request: HttpRequest, everything: Sequence[Row], rows: list[Row], facets: Facets[Row]
) -> dict[str, Any]:
    """The arguments of `render_list`, with a filter for each facet. `rows` are searched already."""
    filters = {}
    for title, values in facets.items():
        counts = Counter(value for row in everything for value in values(row))
        common = {value for value, _ in counts.most_common(_MOST_OPTIONS)}
        # A rare value that a link has chosen must still show as chosen.
        common.add(wanted(request, title))
        filters[title] = {
            value: f"{label(value)} ({n:,})" for value, n in counts.items() if value in common
        }
        rows = filtered(request, rows, title, values)
    return {"rows": rows, "total": len(everything), "filters": filters}


def filtered(
    request: HttpRequest, rows: Iterable[Row], title: str, values: Callable[[Row], Collection[str]]
) -> list[Row]:
    value = wanted(request, title)
    return [row for row in rows if not value or value in values(row)]
