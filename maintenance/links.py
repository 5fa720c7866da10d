"""Addresses of the admin's pages. Importing `maintenance.admin` for them would register it."""

from urllib.parse import urlencode

from django.http import HttpRequest
from django.urls import reverse


def page_url(request: HttpRequest, page: str, **query: object) -> str:
    """Names go in the query string, since no path can hold every name."""
    path = reverse(f"admin:maintenance_{page}", current_app=request.current_app)
    return f"{path}?{urlencode(query)}" if query else path
