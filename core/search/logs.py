"""`--save-logs`: each trial's log, under the name that tt-xla's script gives it."""

from itertools import count
from pathlib import Path

from mpconsole.core.runs.secrets import masked
from mpconsole.core.runs.user_files import replace_file
from mpconsole.core.search.record import SearchRecord
from mpconsole.core.search.report import dtype_name


def save_logs(record: SearchRecord, folder: Path) -> None:
    assert record.start is not None
    target, run_folder = record.start.target, record.state.folder
    high, low = (dtype_name(precision.weights) for precision in (target.high, target.low))
    baselines = {"baseline": f"all_{high}", "mlp": f"mlp_{low}", "all": f"all_{low}"}
    iterations = count(1)
    for row in record.rows:
        if row.point.role in baselines:
            name = f"baseline_{baselines[row.point.role]}.log"
        else:
            name = f"iter_{next(iterations):03d}_k{len(record.plan(row.point).lowered)}.log"
        if row.trial.job is not None:
            log = run_folder.log(row.trial.job).read_bytes()
            replace_file(run_folder, folder / name, masked(log.decode(errors="replace")))
