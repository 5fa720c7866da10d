"""Fills the `lease` and `key` options from a call's arguments."""

import inspect
import re
from collections.abc import Callable, Mapping
from string import Formatter
from typing import Any, get_args, get_type_hints


class Templates:
    """Names with `{placeholders}`, or a function of the arguments that gives names."""

    def __init__(
        self, option: str, given: tuple[str, ...] | Callable[..., object], body: Callable[..., Any]
    ) -> None:
        self._option, self._given, self._body = option, given, body
        self.signature = inspect.signature(body)
        #: The names, if they are the same for every call.
        self.fixed: tuple[str, ...] | None = None
        if not callable(given) and not self._checked_placeholders(given):
            self.fixed = tuple(template.format_map({}) for template in given)

    def fill(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> object:
        if callable(self._given):
            return self._given(*args, **kwargs)
        if self.fixed is not None:
            return self.fixed
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        values = {**kwargs, **bound.arguments}
        try:
            return tuple(self._filled(template, values) for template in self._given)
        except KeyError as missing:
            problem = f"The {self._option} name needs {missing}, which this call lacks."
            raise TypeError(problem) from None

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
        try:
            fields = [part[1] for template in templates for part in Formatter().parse(template)]
        except ValueError as error:
            raise ValueError(f"{self._option} is not a valid template: {error}.") from None
        names = {re.split(r"[.\[]", field)[0] for field in fields if field is not None}
        parameters = self.signature.parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        for name in sorted(names):
            if name not in parameters and not (takes_any and name.isidentifier()):
                raise ValueError(
                    f"{self._option} uses {{{name}}}, which is not an argument of the task "
                    f"(it takes: {', '.join(parameters) or 'nothing'})."
                )
        return names
