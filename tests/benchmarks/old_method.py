"""The method that `mpconsole search` replaces, written anew to be run beside it.

Diagonal Fisher scores from 100 windows, three baselines, bisection on the number of weights, plain
rounding, and a new process for each trial. It reads the same windows as mpconsole.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from mpconsole.backends.model.__main__ import import_libraries

HIGH, LOW = "bfp_bf8", "bfp_bf4"
WINDOWS = 100
RELATIVE = 0.9  # the threshold, as a share of the baseline


def score(model, work):
    """Write the scores, the weights' sizes, and the answers that trials are compared with."""
    import plain_model
    import torch

    network, splits = plain_model.load(model), plain_model.splits(model)
    measured = splits.measured[:32].tokens
    answers = plain_model.predictions(network, measured)
    modules = plain_model.matrices(network)
    weights = [module.weight.requires_grad_() for module in modules.values()]
    fishers = [torch.zeros_like(weight) for weight in weights]
    tokens = splits.calibration.tokens[:WINDOWS]
    for window in tokens.split(1):
        gradients = torch.autograd.grad(network(window, labels=window).loss, weights)
        for fisher, gradient in zip(fishers, gradients, strict=True):
            fisher.addcmul_(gradient, gradient, value=1 / len(tokens))
    scores = {
        name: (fisher * (module.weight - plain_model.cast(module, LOW)).square()).mean().item()
        for (name, module), fisher in zip(modules.items(), fishers, strict=True)
    }
    work.mkdir(parents=True, exist_ok=True)
    sizes = {name: module.weight.numel() for name, module in modules.items()}
    _write(work / "sizes.json", sizes)
    _write(work / "answers.json", [measured.tolist(), answers.tolist()])
    _write(work / "scores.json", dict(sorted(scores.items(), key=lambda item: -item[1])))


def trial(model, work):
    """Print the TOP1 p5 of the config in `work`."""
    import plain_model
    import torch

    network, _, _ = plain_model.load_on_device(model, work / "config.json")
    tokens, answers = map(torch.tensor, _read(work / "answers.json"))
    agreement = (plain_model.predictions(network, tokens) == answers).double().mean(1)
    print(100 * agreement.quantile(0.05).item())


def search(model, work):
    """Leave the best config in `work`. Prints it with the number of trials."""
    order, measured = least_sensitive_first(work), []

    def passes(lowered):
        write_config(work / "config.json", lowered)
        done = subprocess.run(command("trial", model, work), stdout=subprocess.PIPE, check=True)
        measured.append(float(done.stdout))
        return measured[-1] >= RELATIVE * measured[0]

    passes([])
    passes([name for name in order if "mlp" in name])
    best, failing = (len(order), len(order) + 1) if passes(order) else (0, len(order))
    while failing - best > 1:
        middle = (best + failing) // 2
        best, failing = (middle, failing) if passes(order[:middle]) else (best, middle)
    write_config(work / "config.json", order[:best])
    print(json.dumps({"trials": len(measured), "config": str(work / "config.json")}))


def command(step, model, work):
    return [sys.executable, __file__, step, "--model", model, "--work", str(work)]


def least_sensitive_first(work):
    return list(reversed(_read(work / "scores.json")))


def nearest_share(work, share):
    """The least sensitive weights, as many as come nearest to this share of the elements."""
    order, sizes = least_sensitive_first(work), _read(work / "sizes.json")
    choices = (order[:count] for count in range(len(order) + 1))
    wanted = share * sum(sizes.values())
    return min(choices, key=lambda names: abs(sum(map(sizes.get, names)) - wanted))


def write_config(path, lowered):
    _write(path, {"default": HIGH, **dict.fromkeys(lowered, LOW)})
    return path


def _write(path, value):
    path.write_text(json.dumps(value))


def _read(path):
    return json.loads(path.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["score", "trial", "search"])
    parser.add_argument("--model", required=True)
    parser.add_argument("--work", type=Path, required=True)
    options = parser.parse_args()
    if options.step != "search":
        import_libraries()  # as our worker does, so that neither pays for what else is installed
    if options.step == "score":
        score(options.model, options.work)
    elif options.step == "trial":
        trial(options.model, options.work)
    else:
        search(options.model, options.work)


if __name__ == "__main__":
    main()
