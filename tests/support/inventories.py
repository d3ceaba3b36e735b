"""Inventories with the parameter names of well-known families, built without any model."""

from msgspec.structs import replace

from mpconsole.core.precision.inventory import ROUTER, Inventory, Unlowerable, Weight
from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.targets import load_target

ATTENTION = {f"self_attn.{role}_proj": role for role in "qkvo"}
DENSE = {f"mlp.{role}_proj": role for role in ("gate", "up", "down")}
JOINED = {"mlp.gate_up_proj": "gate_up", "mlp.down_proj": "down"}
DELTA_NET = {f"linear_attn.in_proj_{part}": "other" for part in ("qkv", "z", "b", "a")}
FUSED = {"mlp.experts.gate_up_proj": "gate_up", "mlp.experts.down_proj": "down"}
NUMBERED = {f"mlp.experts.{n}.{role}_proj": role for n in (0, 1) for role in ("up", "down")}


def decoder(layers=4, mlp=DENSE, head=False, root="model", width=64):
    weights, others = [], [Unlowerable(f"{root}.embed_tokens.weight", 640, 1280, "embedding")]
    for layer in range(layers):
        for part, role in (ATTENTION | mlp).items():
            module, fused = f"{root}.layers.{layer}.{part}", part in FUSED
            shape = (4,) * fused + (width * (1 + (part in mlp)), width)
            name = module if fused else f"{module}.weight"
            weights.append(Weight(name, module, shape, "out_in", layer, role, "experts" in part))
        others.append(Unlowerable(f"{root}.layers.{layer}.input_layernorm.weight", 64, 128, "norm"))
    output = Weight("lm_head.weight", "lm_head", (10, width), role="head")
    if head:
        weights.append(output)
    else:
        others.append(Unlowerable("lm_head.weight", 640, 0, "tied to the embedding"))
    parts = layers, tuple(weights), tuple(others)
    return Inventory("made/Tiny-Decoder", "0", "causal", *parts, tied_head=None if head else output)


def mixtral(layers=2, head=True):
    model = decoder(layers, FUSED, head)
    names = (f"model.layers.{layer}.mlp.gate.weight" for layer in range(layers))
    others = (*model.unlowerable, *(Unlowerable(name, 256, 512, ROUTER) for name in names))
    return replace(model, unlowerable=others, architecture="MixtralForCausalLM")


def every_third_group(inventory, target):
    """A plan such as a search ends with."""
    plan = Plan.all_high(inventory, load_target(target))
    return plan.lowering(name for group in plan.groups[::3] for name in group.names)
