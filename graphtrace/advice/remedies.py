"""What each remedy costs, and its code."""

from collections.abc import Iterable

from graphtrace.advice import libraries
from graphtrace.model.peak import Remedy, Trade
from graphtrace.model.places import Frame, location

CHUNKS = 8
SMALLEST_HELP = 0.04  # of the peak
IMPORT = "from torch.utils.checkpoint import checkpoint"


def checkpoint(peak: int, stack: str, group: int, count: int, total: int) -> Remedy:
    """`count` of `total` blocks, or groups of layers, of the modules at the path `stack`.

    Both are 0 where the number is unknown.
    """
    owner = "model" + "".join(f".{each}" for each in stack.split(".") if each)
    which = f"the first {count} of the {total}" if count < total else f"the {total or ''}".strip()
    if group > 1:
        change = f"Checkpoint {which} groups of {group} layers in `{owner}`."
        code = [
            f"for at in range(0, {count * group}, {group}):",
            f"    x = checkpoint({owner}[at : at + {group}], x, use_reentrant=False)",
            *[f"x = {owner}[{count * group} :](x)"] * (count < total),
        ]
    else:
        change = f"Checkpoint {which} blocks of `{owner}`."
        blocks = owner
        if "*" in stack:  # stacks side by side
            parent, _, name = owner.rpartition(".")
            stacks = f'name, stack in {parent}.named_children() if fnmatch(name, "{name}")'
            blocks = f"[block for {stacks} for block in stack]"
        code = [
            *["from fnmatch import fnmatch"] * ("*" in stack),
            "from functools import partial",
            f"for block in {f'list({blocks})[:{count}]' if count < total else blocks}:",
            "    block.forward = partial(checkpoint, block.forward, use_reentrant=False)",
        ]
    cost = "Each runs its forward pass twice, which for all of them adds about a third to a step."
    return Remedy(Trade.CHECKPOINT, peak, change, cost, "\n".join([IMPORT, *code]), count)


def precision(peak: int, device: str) -> Remedy:
    return Remedy(
        Trade.PRECISION,
        peak,
        "Run the forward pass and the loss under bf16 autocast.",
        "Results change a little, and it is slow on hardware without bfloat16.",
        f'with torch.autocast("{device.partition(":")[0]}", dtype=torch.bfloat16):',
        changes_results=True,
    )


def no_foreach(peak: int) -> Remedy:
    return Remedy(
        Trade.OPTIMIZER,
        peak,
        "Have the optimizer update one tensor at a time.",
        "Its step is slower. Results are the same.",
        "foreach=False",
    )


def leaner_optimizer(peak: int) -> Remedy:
    return Remedy(
        Trade.OPTIMIZER,
        peak,
        "Use Adafactor, which keeps far less state than Adam.",
        "Training changes, and the learning rate needs tuning again.",
        "torch.optim.Adafactor(model.parameters())",
        changes_results=True,
    )


def chunked_loss(peak: int) -> Remedy:
    code = [
        IMPORT,
        'part = lambda h, t: F.cross_entropy(head(h), t, reduction="sum")',
        f"chunks = zip(hidden.flatten(0, -2).chunk({CHUNKS}), targets.flatten().chunk({CHUNKS}))",
        "loss = sum(checkpoint(part, h, t, use_reentrant=False) for h, t in chunks)",
        "loss = loss / (targets != -100).sum()",
    ]
    return Remedy(
        Trade.CHUNKED_LOSS,
        peak,
        f"Compute the logits and the loss in {CHUNKS} chunks.",
        "The last layer runs twice, and the whole logits are not there to read.",
        "\n".join(code),
    )


def fused_attention(peak: int, softmax: Frame | None) -> Remedy:
    where = f" around {location(softmax.file, softmax.line)}" if softmax else ""
    return Remedy(
        Trade.ATTENTION,
        peak,
        f"Replace the attention{where} with the fused kind, which saves no score matrices.",
        "The attention weights are not there to read. Pass any mask as is_causal or attn_mask.",
        "F.scaled_dot_product_attention(q, k, v)",
    )


def ranked(found: Iterable[Remedy], peak: int, frames: Iterable[Frame]) -> list[Remedy]:
    """Those that help, each with the setting of the trainer that `frames` are under."""
    helpful = [each for each in found if each.peak_bytes <= (1 - SMALLEST_HELP) * peak]
    files = {frame.file for frame in frames}
    for each in helpful:
        each.setting = libraries.setting_for(each, files)
    return sorted(helpful, key=lambda each: each.peak_bytes)
