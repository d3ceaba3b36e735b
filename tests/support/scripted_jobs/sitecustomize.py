"""Teaches each mpconsole process that has this folder on its path the `jobs` kind of run."""

import sys

if any(word.endswith(("/mpconsole", ".runs.runner")) for word in sys.orig_argv[:4]):
    from mpconsole.core.runs import kind

    kind._MODULES["jobs"] = "jobs_kind"
