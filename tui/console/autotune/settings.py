"""The few settings that most tuning runs need."""

from itertools import chain

from mpconsole.core.autotune.spec import SOURCE_FIELDS, TuneSpec
from mpconsole.core.runs.spec import revised
from mpconsole.tui.console.widgets.form import Field, Form, spec_field

_SOURCES = {
    "gather matmuls": "in_features",
    "my script": "command",
    "my kernel": "kernel",
    "a recording": "replay",
}
_HINTS = {
    "in_features": "4096",
    "command": "prog --m {m}",
    "kernel": "FILE.py",
    "replay": "FILE.csv",
}


class Settings(Form):
    def __init__(self) -> None:
        super().__init__("Settings", self._set)
        self.spec = TuneSpec(in_features=4096)
        self._source = "in_features"
        self._list_fields()

    def adopt(self, spec: TuneSpec) -> None:
        self.spec = revised(spec, {"only": None})
        self._source = next(name for name in SOURCE_FIELDS if getattr(spec, name) is not None)
        self._list_fields()

    def _set(self, name: str, text: str) -> None:
        if name != "tune":
            self.spec = revised(self.spec, {name: text})
        elif _SOURCES[text] != self._source:
            self._source = _SOURCES[text]
            stale = chain(SOURCE_FIELDS, *SOURCE_FIELDS.values(), ["strategy", "table"])
            self.spec = revised(self.spec, dict.fromkeys(stale))
        self._list_fields()

    def _list_fields(self) -> None:
        spec, source = self.spec, self._source
        title = next(title for title, name in _SOURCES.items() if name == source)
        fields = [
            Field("tune", title, choices=list(_SOURCES)),
            spec_field(spec, source, _HINTS[source]),
        ]
        if source == "in_features":
            fields.append(spec_field(spec, "mode"))
        if "grid" in SOURCE_FIELDS[source]:
            hint = "the usual" if source == "in_features" else "m=1,2 n=16..64*2"
            fields.append(Field("grid", " ".join(spec.grid), hint))
        if source != "command":
            fields.append(spec_field(spec, "strategy", "guided"))
        self.set_rows([*fields, spec_field(spec, "table")])
