"""Answers one question about a model, from standard input, without loading its weights."""

import sys

import msgspec

from mpconsole.backends.model import hub
from mpconsole.backends.model.startup import exit_at_once, import_libraries
from mpconsole.core.errors import InputError
from mpconsole.core.measure.preflight import Inspect
from mpconsole.core.measure.protocol import Findings


def inspect(question: Inspect) -> Findings:
    import torch

    from mpconsole.backends.model import networks
    from mpconsole.backends.model.loading import inventory_of
    from mpconsole.backends.model.windows import cut_splits

    setup = question.setup
    folder = hub.fetch_description(setup)
    config = networks.load_config(setup, folder)
    inventory = inventory_of(setup, folder, config)
    if not question.emulate:
        return Findings(inventory)
    networks.check_emulable(setup, config, inventory)
    hub.missing_weights(setup.model, folder)
    cut_splits(setup, networks.load_tokenizer(setup, folder), inventory.task)
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return Findings(inventory, max((gpu.total_memory for gpu in gpus), default=0))


def main() -> None:
    answer: Findings | str
    question = msgspec.json.decode(sys.stdin.buffer.read(), type=Inspect)
    try:
        hub.fetch_description(question.setup)  # a mistyped name need not wait for the imports
        import_libraries()
        answer = inspect(question)
    except InputError as error:
        answer = str(error)
    sys.stdout.flush()
    sys.stdout.buffer.write(b"\n" + msgspec.json.encode(answer))
    exit_at_once()


if __name__ == "__main__":
    main()
