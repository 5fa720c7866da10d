"""Addresses of the admin's pages. Importing `maintenance.admin` for them would register it."""

from urllib.parse import urlencode

from django.http import HttpRequest
from django.urls import reverse


def page_url(request: HttpRequest, page: str, **query: object) -> str:
    """Names go in the query string, since no path can hold every name."""
    # A list has hundreds of links to the same few pages, and `reverse` is slow.
    paths = vars(request).setdefault("_maintenance_paths", {})
    if page not in paths:
        paths[page] = reverse(f"admin:maintenance_{page}", current_app=request.current_app)
    path: str = paths[page]
    return f"{path}?{urlencode(query)}" if query else path
