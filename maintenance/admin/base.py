"""What every page shares: its permission, its one reading of the status, and its context."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.db import Error, connections, transaction
from django.http import Http404, HttpRequest, HttpResponse
from django.template.response import TemplateResponse
from django.urls import URLPattern, path

from maintenance.exceptions import StoreUnavailableError
from maintenance.rules.limits import checked_name
from maintenance.status.current import Status, read_status
from maintenance.values import first_line

if TYPE_CHECKING:
    _ModelAdmin = admin.ModelAdmin[Any]
else:
    _ModelAdmin = admin.ModelAdmin

Page = Callable[["StatusAdmin", HttpRequest, Status], HttpResponse]


class StatusAdmin(_ModelAdmin):
    """Pages that show the status. They take the place of the admin's forms for editing rows."""

    #: By name. "changelist" is the one that the admin's index links to.
    pages: dict[str, Page]

    def has_view_permission(self, request: HttpRequest, obj: object = None) -> bool:
        return request.user.has_perm("maintenance.view_task")

    def has_module_permission(self, request: HttpRequest) -> bool:
        return self.has_view_permission(request)

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: object = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: object = None) -> bool:
        return False

    def get_urls(self) -> list[URLPattern]:
        return [
            path(
                "" if name == "changelist" else f"{name}/",
                self._view(page),
                name=f"maintenance_{self.opts.model_name}_{name}",
            )
            for name, page in self.pages.items()
        ]

    def context(self, status: Status) -> dict[str, Any]:
        title = str(self.opts.verbose_name_plural).capitalize()
        return {"opts": self.opts, "title": title, "status": status, "now": status.now}

    def render(
        self, request: HttpRequest, status: Status, template: str, **context: Any
    ) -> TemplateResponse:
        context = {**self.admin_site.each_context(request), **self.context(status), **context}
        return TemplateResponse(request, f"admin/maintenance/{template}.html", context)

    def _view(self, page: Page) -> Callable[[HttpRequest], HttpResponse]:
        def view(request: HttpRequest) -> HttpResponse:
            if not self.has_view_permission(request):
                raise PermissionDenied
            request.current_app = self.admin_site.name
            status = read_status()
            error = status.error
            if status.now is not None:
                try:
                    return page(self, request, status)
                except (Error, StoreUnavailableError) as failure:
                    error = first_line(failure)
            response = self.render(request, status, "unknown", error=error)
            response.status_code = 503
            return response

        wrapped = self.admin_site.admin_view(view)
        # On SQLite, a request's transaction would block the connection that lease writes use.
        for alias in connections:
            wrapped = transaction.non_atomic_requests(alias)(wrapped)
        return wrapped


def name_in(request: HttpRequest, parameter: str = "name") -> str:
    """The task, lease or call that the page is about."""
    try:
        return checked_name(request.GET.get(parameter, ""), parameter)
    except ValueError as error:
        raise Http404(str(error)) from None
