"""The copies of a search's logs that `--save-logs` makes, named as tt-xla's script does."""

from collections import Counter
from itertools import count
from pathlib import Path

from mpconsole.core.runs.secrets import masked
from mpconsole.core.runs.user_files import replace_file
from mpconsole.core.search.report.description import toolchain_level_names
from mpconsole.core.search.results import SearchResults


def save_logs(results: SearchResults, folder: Path) -> None:
    assert results.start is not None
    run_folder = results.state.folder
    high, *_, low = toolchain_level_names(results.start)
    baselines = {"baseline": f"all_{high}", "mlp": f"mlp_{low}", "all": f"all_{low}"}
    iterations, times = count(1), Counter[str]()
    for row in results.rows:
        if row.point.role in baselines:
            times[role := row.point.role] += 1
            again = f"_{times[role]}" if times[role] > 1 else ""
            name = f"baseline_{baselines[role]}{again}.log"
        else:
            name = f"iter_{next(iterations):03d}_k{len(results.plan(row.point).lowered)}.log"
        if row.trial.job is not None:
            log = run_folder.log(row.trial.job).read_bytes()
            replace_file(run_folder, folder / name, masked(log.decode(errors="replace")))
