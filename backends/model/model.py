"""A loaded model that can be rounded, tapped, and run a few layers at a time.

Its *stages* are its layers, and last all that follows them, up to the head's inputs. To run some,
the network's own code runs from its start, with the earlier layers skipped. So no architecture
needs code of its own.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.hooks import RemovableHandle

from mpconsole.backends.formats.served import Range
from mpconsole.backends.model import kv_cache
from mpconsole.backends.model.attention import FusedAttention, is_slow_in_bfloat16
from mpconsole.backends.model.deferred import Deferred, Rearrangement, Recipe
from mpconsole.backends.model.experts import Multiply, expert_forward, expert_projections, step_into
from mpconsole.backends.model.inventory import find_layers, layer_of
from mpconsole.backends.model.kv_cache import CacheCast
from mpconsole.backends.model.linears import through
from mpconsole.backends.model.matrices import Cast, Matrix, Setting, Substitute, Wiring
from mpconsole.backends.model.rounded import RoundedWeights
from mpconsole.backends.model.routers import route_router, router_weights
from mpconsole.backends.model.seeds import token_seeds
from mpconsole.backends.model.windows import Batch
from mpconsole.core.errors import InputError, unknown
from mpconsole.core.measure.models import index_digest
from mpconsole.core.measure.protocol import Setup
from mpconsole.core.precision.formats import Precision, number_format
from mpconsole.core.precision.inventory import Inventory, Weight
from mpconsole.core.precision.vllm_modules import merged_modules

# What a stage gives: a tensor, or in some architectures a tuple that starts with one.
Output = Any

_LONG_WINDOW = 128  # tokens, beyond which attention's scores can outgrow the matmuls' tensors


class Reached(BaseException):
    """Ends a forward pass early. Not an Exception, which a model's own code might catch."""


@dataclass(frozen=True)
class Config:
    """The default is the unrounded model."""

    settings: Mapping[Matrix, Setting] = field(default_factory=dict)
    kv_cache: CacheCast | None = None
    # By name, those that are no matrix of ours, such as norms and biases.
    parameters: Mapping[str, Substitute] = field(default_factory=dict)
    is_given: bool = False  # whether it is someone's checkpoint, which may be broken
    in_bfloat16: bool = False  # whether all that passes between modules is rounded to that


class LoadedModel(ABC):
    def __init__(
        self, network: Any, inventory: Inventory, folder: Path, device: torch.device
    ) -> None:
        self.network = network
        self.inventory = inventory
        self.folder = folder  # holds the checkpoint, config and tokenizer
        self.device = device
        # Tells its tensors from any others, in a cache's keys.
        self.origin = inventory.model, inventory.revision, index_digest(inventory.model)
        self.corrections: dict[str, Any] = {}  # to its config, by the checkpoint's tensors
        self.wiring = Wiring(device)
        self._stack, self.layers = find_layers(network)
        self.stages = range(len(self.layers) + 1)
        self.matrices = {weight.name: self._matrix(weight) for weight in inventory.weights}
        for parts in merged_modules(inventory).values():
            for part in parts:
                self.matrices[part.name].merged = [self.matrices[each.name] for each in parts]
        self.routers = [self._matrix(weight) for weight in router_weights(network, inventory)]
        self.matmuls = dict(self.matrices)  # those that can be lowered, and a tied head
        self.head: Matrix | None = None  # if it runs apart from the network
        self.unrounded_head: Matrix | None = None
        self.kv_cache: CacheCast | None = None
        self._in_bfloat16 = False
        self._substituted = ExitStack()
        self._displaced: dict[str, Substitute] = {}  # the original's own, outside the layers
        self.has_kv_cache = False
        # The stages at which a run can start: not those that need more of earlier layers than
        # their output, such as shared keys.
        self.cuts: list[int] = []
        self.prologue: list[Matrix] = []  # before the layers, and so part of every run
        self.shared: list[Matrix] = []  # by several layers
        self._by_stage: list[list[Matrix]] = []

    @abstractmethod
    def logits(
        self,
        head_inputs: Sequence[Tensor],
        seeds: Sequence[Tensor] | None = None,
        *,
        unrounded: bool = False,
    ) -> Iterator[Tensor]:
        """[predictions, vocabulary or classes] for each piece, from one reading of the head.

        `seeds` are those of each piece's tokens.
        """

    @abstractmethod
    def tapped_logits(self, head_inputs: Tensor, tokens: Tensor) -> Tensor:
        """Of one piece, for a gradient. `tokens` are its places in the batch."""

    @abstractmethod
    def adding_to_inputs(self, origin: Tensor) -> RemovableHandle:
        """Adds this before the first matmul, so that a gradient flows though no weight has one."""

    @abstractmethod
    def _up_to_head(self, batch: Batch, use_cache: bool) -> Tensor:
        """One pass of the network."""

    def config(
        self,
        precisions: Mapping[str, Precision],
        setup: Setup,
        rounded: RoundedWeights | None = None,
        routers: Precision | None = None,
        input_ranges: Mapping[str, Range] | None = None,
    ) -> Config:
        """Matrices that are not named are unrounded."""
        self.check_names(precisions.keys())
        named = ((self.matmuls.get(name), own) for name, own in precisions.items())
        settings = {m: m.setting_for(own, setup, rounded) for m, own in named if m}
        for matrix, setting in settings.items():
            name = matrix.weight.name
            if input_ranges and number_format(precisions[name].activations).calibrated:
                settings[matrix] = setting._replace(input_range=input_ranges[name])
        if routers:
            settings |= {router: router.setting_for(routers, setup) for router in self.routers}
        cached_as = kv_cache.narrowed(setup.kv_cache) if self.has_kv_cache else None
        return Config(settings, CacheCast(cached_as) if cached_as else None)

    def bfloat16_config(self) -> Config:
        """The original as a runtime runs it in bf16, which is the noise floor of any figure."""
        if self.inventory.dtype == "bfloat16":
            return Config(in_bfloat16=True)
        setting = Setting(cast=Cast("bfloat16", "input", "host"))
        return Config(dict.fromkeys(self.matmuls.values(), setting), in_bfloat16=True)

    def check_names(self, names: Any) -> None:
        """A stored run may name a matrix that no text reaches, which makes no difference."""
        kept = (other.name for other in self.inventory.unlowerable if other.is_idle)
        if strangers := set(names).difference(self.matmuls, kept):
            raise unknown("weight", min(strangers), self.matmuls)

    def apply(self, config: Config) -> None:
        self.kv_cache, self._in_bfloat16 = config.kv_cache, config.in_bfloat16
        self._substituted.close()
        self._displaced = {
            name: Substitute("", self.network.get_parameter(name))
            for name in config.parameters
            if self.layer_of(name) is None
        }
        self._substituted.enter_context(self.substituting(config.parameters))
        exact = Setting()
        for matrix in (*self.matmuls.values(), *self.routers, *self.prologue):
            matrix.setting = config.settings.get(matrix, exact)

    @contextmanager
    def substituting(self, parameters: Mapping[str, Substitute]) -> Iterator[None]:
        """In every module that holds one of them."""
        # Unlike get_parameter, this finds one that is a substitute already.
        new = {id(attrgetter(name)(self.network)): its for name, its in parameters.items()}
        places = [
            (module._parameters, key, own)
            for module in (self.network.modules() if new else ())
            for key, own in module._parameters.items()
            if id(own) in new
        ]
        for holder, key, own in places:
            holder[key] = new[id(own)].values
        try:
            yield
        finally:
            for holder, key, own in places:
                holder[key] = own

    @property
    def longest_window(self) -> int:
        """In tokens, or 0 if its config sets no limit."""
        config = self.network.config.get_text_config()
        limits = (getattr(config, name, 0) for name in ("max_position_embeddings", "max_seq_len"))
        return max(next(filter(None, limits), 0), 0)

    def layer_of(self, parameter: str) -> int | None:
        return layer_of(parameter, self._stack)

    def drop(self) -> None:
        for matrix in (*self.matmuls.values(), *self.routers, self.unrounded_head):
            if matrix:
                matrix.drop()

    def matrices_of(self, stages: range) -> list[Matrix]:
        """With routers and the head, and without the prologue."""
        return [matrix for stage in stages for matrix in self._by_stage[stage]]

    @contextmanager
    def wired(self, **changes: Any) -> Iterator[None]:
        before = {name: getattr(self.wiring, name) for name in changes}
        vars(self.wiring).update(changes)
        try:
            yield
        finally:
            vars(self.wiring).update(before)

    def halved(self) -> AbstractContextManager[None]:
        """In bfloat16 where that is faster, for work whose last digits do not matter."""
        return self.wired(dtype=self.wiring.halved)

    def autocast(self) -> torch.autocast:
        halved = self.wiring.dtype == torch.bfloat16
        return torch.autocast(self.device.type, torch.bfloat16, enabled=halved)

    def run(
        self,
        batch: Batch,
        stages: range,
        before: Output = None,
        cast_kv: kv_cache.Cast | None = None,
    ) -> Output:
        """The last stage's output, given `before`, that of the stage before the first.

        The model's very last gives what reaches the head: [scored tokens, width]. `cast_kv` stands
        in for the cast to `kv_cache`.
        """
        cast_kv = cast_kv or self.kv_cache
        reached: list[Output] = []

        def stop(_layer: nn.Module, _inputs: object, output: Output) -> None:
            reached.append(each_tensor(output, lambda tensor: tensor))
            raise Reached

        with ExitStack() as stack, suppress(Reached):
            if self._in_bfloat16:
                leaves = (each for each in self.network.modules() if not each._modules)
                for module in (*leaves, *self.layers):
                    stack.enter_context(module.register_forward_hook(_rounded_to_bfloat16))
            if stages.stop < self.stages.stop:
                stack.enter_context(self.layers[stages[-1]].register_forward_hook(stop))
            if cast_kv:
                stack.enter_context(kv_cache.casting_kv(self.layers, cast_kv))
            if batch.scored.shape[1] > _LONG_WINDOW or is_slow_in_bfloat16(self.device):
                stack.enter_context(FusedAttention())
            stack.enter_context(self._skipping(stages.start, before))
            stack.enter_context(self.wired(seeds=token_seeds(batch).to(self.device)))
            reached.append(self._up_to_head(batch, use_cache=cast_kv is not None))
        return reached[0]

    @contextmanager
    def _skipping(self, layers: int, before: Output) -> Iterator[None]:
        before = each_tensor(before, Tensor.clone)  # a layer may write into its input
        with ExitStack() as stack:
            for layer in self.layers[:layers]:
                stack.enter_context(replaced(layer, lambda *_, **__: before))
            yield

    def _prepare(self, probe: Batch) -> None:
        """Takes over the matmuls, and learns from `probe` how the stages hang together."""
        self._probe = probe
        with self.wired(hollow=True):
            self._route_matmuls()
            self._find_stages()
            self.cuts = self._sound_cuts(self.stages[1:])

    def _find_stages(self) -> None:
        stage, last = -1, self.stages[-1]
        uses: dict[Matrix, dict[int, None]] = {}

        def enter(number: int, *_: object) -> None:
            nonlocal stage
            stage = number

        def note(matrix: Matrix, *_: object) -> None:
            uses.setdefault(matrix, {})[stage] = None

        with ExitStack() as stack, self.wired(tap=note):
            for number, layer in enumerate(self.layers):
                stack.enter_context(layer.register_forward_pre_hook(partial(enter, number)))
            for layer in self.layers[-1:]:
                stack.enter_context(layer.register_forward_hook(partial(enter, last)))
            self.run(self._probe, self.stages)
        self._by_stage = [[] for _ in self.stages]
        for matrix in (*self.matmuls.values(), *self.routers):
            own = last if matrix is self.head else matrix.weight.layer or 0
            first = min(uses.get(matrix, [own]))
            if self.layers and first < 0 and matrix.weight.layer is None:
                self.prologue.append(matrix)
                continue
            self._by_stage[own if first < 0 else first].append(matrix)
            if len(uses.get(matrix, ())) > 1:
                self.shared.append(matrix)
                matrix.is_shared = True

    def _sound_cuts(self, cuts: Sequence[int], cast_kv: kv_cache.Cast | None = None) -> list[int]:
        """Those at which the probe can stop and start again, and give exactly what it gave."""
        whole = self.run(self._probe, self.stages, None, cast_kv)

        def sound(some: Sequence[int]) -> bool:
            output = None
            try:
                for start, stop in pairwise([0, *some, self.stages.stop]):
                    output = self.run(self._probe, range(start, stop), output, cast_kv)
            except Exception:  # whatever a layer raises on missing what a skipped one leaves for it
                return False
            return isinstance(output, Tensor) and torch.equal(whole, output)

        if sound(cuts):
            return list(cuts)
        singly = [cut for cut in cuts if sound([cut])]
        return singly if sound(singly) else []

    def _matrix(self, weight: Weight) -> Matrix:
        return Matrix(weight, self._recipe(weight), self.wiring)

    def _recipe(self, weight: Weight) -> Recipe:
        parameter = self.network.get_parameter(weight.name)
        if not isinstance(parameter, Deferred):
            raise InputError(
                f"cannot emulate {self.inventory.model}: transformers computes {weight.name} as "
                "it loads it; save the loaded model, and give that"
            )
        return parameter.recipe

    def _module_of(self, matrix: Matrix) -> Any:
        return self.network.get_submodule(matrix.weight.name.rpartition(".")[0])

    def _route_matmuls(self) -> None:
        matrices = {id(self.network.get_parameter(name)): m for name, m in self.matrices.items()}
        fused: dict[Any, dict[str, Multiply]] = {}
        for module in self.network.modules():  # several may hold one parameter
            for name, parameter in module.named_parameters(recurse=False):
                matrix = matrices.get(id(parameter))
                if matrix and matrix.weight.fused:
                    fused.setdefault(module, {})[name] = matrix.multiply
                elif matrix and not matrix.weight.convolution and name == "weight":
                    module.forward = through(module, matrix.multiply)
                    if matrix is not self.head:  # for code that goes round the module
                        parameter.recipe = Rearrangement(matrix.as_stored, ())
        for module, products in fused.items():
            if expert_projections(module):
                module.forward = expert_forward(module, products)
            else:
                step_into(module, lambda name, _, own=products: own.get(name))  # type: ignore[misc]
        for router in self.routers:
            route_router(self._module_of(router), router)


@contextmanager
def replaced(module: Any, forward: Callable[..., object]) -> Iterator[None]:
    earlier = module.forward
    module.forward = forward
    try:
        yield
    finally:
        module.forward = earlier


def each_tensor(output: Output, change: Callable[[Tensor], Any]) -> Output:
    """The same shape, with its tensors changed, and None for all else."""
    if isinstance(output, tuple | list):
        return tuple(each_tensor(each, change) for each in output)
    return change(output) if isinstance(output, Tensor) else None


def _rounded_to_bfloat16(_module: nn.Module, _inputs: object, output: Output) -> Output:
    def rounded(tensor: Tensor) -> Tensor:
        return tensor.bfloat16().float() if tensor.dtype == torch.float32 else tensor

    return tree_map_only(Tensor, rounded, output)
