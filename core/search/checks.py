"""All that can be wrong with a search before it starts, cheapest first."""

import re
from pathlib import Path

from mpconsole.core.emulation.rounding_support import check_checkpoint_folder, check_roundable
from mpconsole.core.errors import InputError
from mpconsole.core.files.documents import read_json
from mpconsole.core.files.text import read_bytes
from mpconsole.core.files.writing import check_writable
from mpconsole.core.search.devices.command import CHECKPOINT, CONFIG
from mpconsole.core.search.paths import Paths, search_paths
from mpconsole.core.search.space import Space, config_files, scores_file, search_space
from mpconsole.core.search.spec import GOALS, SearchSpec
from mpconsole.core.search.strategies.share import SHARE_SLACK
from mpconsole.core.streams.top1 import PatternRecogniser
from mpconsole.core.targets.target import load_target


def check_search(spec: SearchSpec) -> None:
    if len(goals := [f"--{name}" for name in GOALS if getattr(spec, name) is not None]) > 1:
        raise InputError(f"{' and '.join(goals)} are different goals: give one")
    _check_device(spec)
    target = load_target(spec.target, spec.workdir)
    _check_rounding(spec)
    if spec.round:
        check_roundable(target.low.weights)
    paths = search_paths(spec, target)
    _check_paths(paths)
    if scores := scores_file(spec, target):
        read_json(scores)  # a malformed file need not wait for the model's inspection
        if str(scores) in (paths.config, paths.report):
            raise InputError(f"{scores} holds the scores: name another file to write")
    space = search_space(spec, target)
    _check_share(spec, space)
    everything = space.start.lowering(name for group in space.free for name in group.names)
    for file in config_files(spec, everything, Path(paths.config)):
        check_writable(file.path)


def _check_device(spec: SearchSpec) -> None:
    if spec.test is not None and spec.command is not None:
        raise InputError("--test and --command both name the device's trial: give one")
    if spec.test is not None:
        _check_test(spec, spec.test)
    if spec.command is not None:
        words = spec.words(spec.command)
        script = words[1] if len(words) > 1 and Path(words[0]).name.startswith("python") else ""
        if script.endswith(".py") and spec.ray is None and not spec.path(script).is_file():
            raise InputError(f"the command's script {spec.path(script)} does not exist")
    if spec.pattern is not None:
        PatternRecogniser(spec.pattern)
        if spec.emulated:
            raise InputError("--pattern reads your own test's output: add --test or --command")
    if spec.ray is not None and not spec.emulated and CONFIG not in (spec.command or ""):
        raise InputError(
            f"a cluster's hosts do not share your config file: use {CONFIG} in --command"
        )


def _check_test(spec: SearchSpec, test: str) -> None:
    """Without pytest: collecting a device's tests may open the device."""
    file, *names = test.partition("[")[0].split("::")
    path = spec.path(file)
    if not file or not path.exists():
        raise InputError(f"no such test: {path} does not exist")
    source = read_bytes(path) if path.is_file() else b""
    named = not names or re.search(rb"\b%b\b" % re.escape(names[-1].encode()), source)
    made_on_import = re.search(rb"import \*|globals\(\)|setattr\(", source)
    if not (named or made_on_import):
        raise InputError(f"no such test: {path} has no {names[-1]}")


def _check_rounding(spec: SearchSpec) -> None:
    loads_checkpoint = CHECKPOINT in (spec.command or "")
    if spec.round and not (spec.emulated or loads_checkpoint):
        raise InputError(
            "--round changes the weights, which this test would not load: "
            f"use a --command that loads the model from {CHECKPOINT}"
        )
    if not spec.round and (loads_checkpoint or spec.checkpoint):
        raise InputError("only --round writes a checkpoint: add it")


def _check_paths(paths: Paths) -> None:
    check_writable(Path(paths.config))
    check_writable(Path(paths.report))
    if paths.logs:
        check_writable(Path(paths.logs), folder=True)
    if paths.checkpoint:
        check_checkpoint_folder(Path(paths.checkpoint))


def _check_share(spec: SearchSpec, space: Space) -> None:
    start = space.start
    most = start.lowered_share + sum(group.elements for group in space.free) / start.elements
    if spec.share is not None and spec.share > most + SHARE_SLACK:
        raise InputError(f"--share {spec.share:g} is out of reach: pins leave at most {most:.3f}")
