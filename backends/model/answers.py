"""The original's greedy answers, as windows on which another model can be measured.

Up to the first token at which two models differ, they have written the same text. So one pass over
the original's answer finds that token, and the other model need write nothing.
"""

import torch
from torch import Tensor

from mpconsole.backends.model import references
from mpconsole.backends.model.blocks import Runner
from mpconsole.backends.model.calibration import rows_at_once
from mpconsole.backends.model.language import LanguageModel
from mpconsole.backends.model.model import Config
from mpconsole.backends.model.windows import Windows
from mpconsole.backends.serving import progress
from mpconsole.core.measure.protocol import answer_lengths

_ANSWERS = "greedy_answers"


def answered(runner: Runner, windows: Windows) -> Windows:
    """The start of each window as a prompt, and then its answer, which is what is scored."""
    model = runner.model
    prompt, answer = answer_lengths(windows.tokens.shape[1])
    if (texts := references.recall(_ANSWERS, model, windows)) is None:
        texts = _written(runner, windows.tokens[:, :prompt], answer)
        references.remember(_ANSWERS, model, windows, texts)
    tokens = texts[:, :-1].cpu()  # the last is predicted, and never read
    return Windows(tokens, (torch.arange(tokens.shape[1]) >= prompt - 1).expand_as(tokens))


def _written(runner: Runner, prompts: Tensor, answer: int) -> Tensor:
    model, start = runner.model, prompts.shape[1]
    assert isinstance(model, LanguageModel)
    batches = prompts.split(rows_at_once(runner, start + answer))
    texts: list[Tensor] = []

    def choose(place: int, logits: Tensor) -> Tensor:
        done = len(texts) * answer + place - start + 1
        progress("the original answers", done, len(batches) * answer)
        return logits.argmax(-1)

    model.apply(Config())
    with runner.holding_all():
        for batch in batches:
            texts.append(model.write(batch, start + answer, choose))
    return torch.cat(texts)
