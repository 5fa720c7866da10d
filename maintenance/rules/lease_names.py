"""Turns the `lease` option and a call's arguments into lease names."""

import inspect
import re
from collections.abc import Callable, Mapping
from string import Formatter
from typing import Any, get_args, get_type_hints

from .limits import checked_leases


class LeaseNames:
    def __init__(
        self, lease: tuple[str, ...] | Callable[..., object], body: Callable[..., object]
    ) -> None:
        self._lease, self._body = lease, body
        self.signature = inspect.signature(body)
        #: The names, if they are the same for every call.
        self.fixed: tuple[str, ...] | None = None
        if not callable(lease) and not self._checked_placeholders(lease):
            self.fixed = checked_leases([template.format() for template in lease])

    def __call__(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[str, ...]:
        if self.fixed is not None:
            return self.fixed
        if callable(self._lease):
            return checked_leases(self._lease(*args, **kwargs))
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        values = {**kwargs, **bound.arguments}
        try:
            return checked_leases([self._filled(template, values) for template in self._lease])
        except KeyError as missing:
            raise TypeError(f"The lease name needs {missing}, which this call lacks.") from None

    def _filled(self, template: str, values: dict[str, Any]) -> str:
        try:
            return template.format_map(values)
        except AttributeError:
            return template.format_map(self._as_models(values))

    def _as_models(self, values: dict[str, Any]) -> dict[str, Any]:
        """A Pydantic argument travels as a dict, and Celery makes the model only for the body."""
        models = {
            name: model.model_validate(values[name])
            for name, hint in get_type_hints(self._body).items()
            if isinstance(values.get(name), dict)
            for model in (hint, *get_args(hint))
            if hasattr(model, "model_validate")
        }
        return values | models

    def _checked_placeholders(self, templates: tuple[str, ...]) -> set[str]:
        names = {
            re.split(r"[.\[]", field)[0]
            for template in templates
            for _, field, _, _ in Formatter().parse(template)
            if field is not None
        }
        parameters = self.signature.parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        for name in sorted(names):
            if name not in parameters and not (takes_any and name.isidentifier()):
                raise ValueError(
                    f"lease uses {{{name}}}, which is not an argument of the task "
                    f"(it takes: {', '.join(parameters) or 'nothing'})."
                )
        return names
