"""The lists, under admin templates that a project or a theme has overridden."""

import pytest
from django import template
from django.contrib.admin import ListFilter
from django.contrib.admin.templatetags.admin_list import result_list
from django.contrib.admin.views.main import ChangeList

from maintenance.models import Action

from .admin_pages import rows, url

register = template.Library()
THEME = {
    "admin/base_site.html": """{% extends "admin/base.html" %}
        {% block footer %}themed base{% endblock %}""",
    # Unlike Django's, it calls each tag without first asking whether the list has that feature.
    "admin/change_list.html": """{% extends "admin/base_site.html" %}{% load admin_list theme %}
        {% block content %}
          {{ media }} {% inspect cl %} {% date_hierarchy cl %} {% search_form cl %}
          {% block object-tools %}{% change_list_object_tools %}{% endblock %}
          {% for spec in cl.filter_specs %}{% admin_list_filter cl spec %}{% endfor %}
          {% block result_list %}{% result_list cl %}{% endblock %} {% pagination cl %}
        {% endblock %}""",
    "admin/search_form.html": "themed search {{ cl.search_fields|join:',' }}",
    "admin/filter.html": """themed filter {{ spec.parameter_name }}
        {% for choice in choices %}{{ choice.query_string }}{% endfor %}""",
    "admin/pagination.html": """{% load admin_list %}themed pages
        {% paginator_number cl 1 %} {{ cl.list_per_page|add:cl.list_max_show_all }}""",
}
SEEN = []


@register.simple_tag(takes_context=True)
def inspect(context, cl):
    """Does what themes' own tags do, which fail on a missing attribute where a template doesn't."""
    assert isinstance(cl, ChangeList)
    assert all(isinstance(spec, ListFilter) for spec in cl.filter_specs)
    assert all(spec.expected_parameters() for spec in cl.filter_specs)
    assert cl.get_query_string({"p": 2}, ["q"]) == "?p=2"
    result_list(cl)
    SEEN.append((set(vars(cl)), set(context.flatten())))
    return ""


@pytest.fixture(autouse=True)
def _themed(settings):
    (engine,) = settings.TEMPLATES
    loaders = [
        ("django.template.loaders.locmem.Loader", THEME),
        "django.template.loaders.app_directories.Loader",
    ]
    options = {**engine["OPTIONS"], "loaders": loaders, "libraries": {"theme": __name__}}
    settings.TEMPLATES = [{**engine, "APP_DIRS": False, "OPTIONS": options}]


@pytest.mark.parametrize("model", ["task", "deferral", "lease", "action"])
def test_a_list_gives_a_theme_all_that_a_models_list_does(stage, admin_client, model):
    stage.start(stage.task("sync"))
    stage.call(stage.task("backup"))
    Action.objects.create(done_at=1, verb="pause", scope="task", name="backup")

    page = admin_client.get(url(f"{model}_changelist", q="backup"))
    assert any("backup" in row for row in rows(page))
    for part in ("base", "search", "filter", "pages"):
        assert f"themed {part}" in page.text
    attributes, context = SEEN[-1]
    admin_client.get("/admin/auth/group/")
    usual_attributes, usual_context = SEEN[-1]
    assert usual_attributes <= attributes
    assert usual_context <= context


@pytest.mark.parametrize("page", ["task_detail", "task_pause", "lease_detail"])
def test_the_other_pages_take_the_themes_base(stage, admin_client, page):
    stage.task("heavy")
    assert "themed base" in admin_client.get(url(page, name="heavy")).text
