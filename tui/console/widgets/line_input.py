"""A one-line text field."""

from dataclasses import replace
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.widgets import Input


class LineInput(Input, inherit_bindings=False):
    """Enter, Escape, Up and Down go to the actions of whatever holds the field."""

    # With priority they run in the order typed, even when a slow link delivers keys in a batch.
    BINDINGS: ClassVar[list[BindingType]] = [
        replace(binding, priority=True)
        for binding in Binding.make_bindings(Input.BINDINGS)
        if binding.key != "enter"
    ]

    def __init__(self, value: str = "", placeholder: str = "", *, id: str | None = None) -> None:
        super().__init__(value, placeholder, compact=True, id=id)
        self.cursor_blink = False  # an idle console sends nothing
