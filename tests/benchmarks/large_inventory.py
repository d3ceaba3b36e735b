"""How policies and configs scale: seconds for a model of many experts, each a matrix of its own."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from mpconsole.core.precision.exports import convert
from mpconsole.core.precision.exports.options import ExportOptions
from mpconsole.core.precision.exports.policy_file import load_policy
from mpconsole.core.precision.targets import load_target
from mpconsole.tui.console.policy.tables import module_rows, rule_rows

sys.path.insert(0, str(Path(__file__).parent.parent))
from support.inventories import decoder, every_third_group


def timings(layers, rules, folder):
    roles = ("gate", "up", "down")
    experts = {f"mlp.experts.{n}.{role}_proj": role for n in range(57) for role in roles}
    inventory, target = decoder(layers, experts), load_target("tt-xla")
    globs = (f"*.layers.{n % layers}.mlp.experts.{n // layers}.*" for n in range(rules))
    text = ";".join(f"{glob}=accurate:w=bfp4" for glob in globs)
    plan, config = every_third_group(inventory, "tt-xla"), folder / "config.json"

    def show(source):
        policy = load_policy(source)
        shown = convert.plan_from_policy(policy, inventory, target)
        return convert.misfit(shown), rule_rows(policy, shown), module_rows(policy, shown, None)

    def export():
        config.write_text(
            convert.render(plan, "tt-xla", config, ExportOptions(globs=False))[0].text
        )

    yield len(inventory.weights)
    yield rules
    for work in (
        lambda: show(text),
        lambda: show(text.replace("experts", "expert")),
        export,
        lambda: convert.plan_from_file(config, inventory),
        lambda: show(config),
    ):
        started = time.process_time()
        work()
        yield f"{time.process_time() - started:.2f}"


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(
        "| matrices | rules | a key in the editor | if no rule matches | writing a config "
        f"| reading it | as a policy |\n{'| --- ' * 7}|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        for size in ((15, 250), (60, 1000), (240, 4000)):
            print("|", " | ".join(map(str, timings(*size, Path(scratch)))), "|", flush=True)
