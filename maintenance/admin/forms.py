"""What an operator fills in to confirm an action."""

from argparse import ArgumentTypeError
from typing import Any

from django import forms

from maintenance.operations.actions import REASON_LENGTH
from maintenance.rules.schedules import Schedule
from maintenance.times import positive_duration
from maintenance.wording import printable


class ReasonForm(forms.Form):
    required_css_class = "required"

    reason = forms.CharField(
        max_length=REASON_LENGTH,
        help_text="Recorded with your name.",
        widget=forms.TextInput({"class": "vLargeTextField", "autofocus": True}),
    )


class PauseForm(ReasonForm):
    field_order = ("length", "reason")

    length = forms.CharField(
        label="For", initial="1h", max_length=50, help_text="Such as 90s, 30m, 2h or 1d."
    )

    def clean_length(self) -> float:
        try:
            return positive_duration(self.cleaned_data["length"])
        except ArgumentTypeError as error:
            raise forms.ValidationError(str(error)) from None


class RunForm(ReasonForm):
    field_order = ("schedule", "reason")

    def __init__(self, data: Any, schedules: list[Schedule], *, needs_arguments: bool) -> None:
        super().__init__(data)
        if not schedules:
            return
        choices = [(str(s.id), printable(f"{s.name} ({s.description})")) for s in schedules]
        if not needs_arguments:
            choices.append(("", "No schedule: no arguments, the task's own queue"))
        self.fields["schedule"] = forms.TypedChoiceField(
            label="As schedule",
            choices=choices,
            coerce=int,
            empty_value=None,
            required=needs_arguments,
            initial=next((s.id for s in schedules if s.enabled), schedules[0].id),
            help_text="The call takes this schedule's arguments, queue and headers.",
        )
        self.order_fields(self.field_order)
