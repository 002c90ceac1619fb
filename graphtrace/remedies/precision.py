"""bfloat16 autocast. It follows each tensor's type through the step, by autocast's own lists."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from graphtrace.advice import remedies
from graphtrace.model.peak import Category, Remedy
from graphtrace.peak.blocks import NEVER, Block, Input, Op
from graphtrace.peak.levels import Changes, lives, without
from graphtrace.remedies.step import Step

ATTENTION, CROSS_ENTROPY = "scaled_dot_product_attention", "cross_entropy_loss"
LOWERED = {"linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "addbmm", "einsum", "prelu"}
LOWERED |= {f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)} | {ATTENTION}
LOSSES = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "nll_loss_nd"}
LOSSES |= {"binary_cross_entropy_with_logits", "cosine_embedding_loss"}
WIDENED_ON_CUDA = {"layer_norm", "group_norm", "softmax", "log_softmax", "sum", "pow", "exp", "log"}
WIDENED_ON_CUDA |= {"norm", "cumsum", "rsqrt", "softplus", "reciprocal", "cosine_similarity"}
WIDENED_ON_CUDA |= {"logsumexp", "upsample_nearest2d", "upsample_bilinear2d", "square"}
FOLLOW_THEIR_FIRST = {"layer_norm", "batch_norm", "group_norm", "instance_norm", "rms_norm"}
UNPREDICTED = {"lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell"}
MOST_IN_FUSED_ATTENTION = 6  # allocations. The plain kind works in float32 whatever it is given.


def find(step: Step) -> Iterator[Remedy]:
    names = {step.name(op) for op in step.ops}
    types = {step.dtype(t) for op in step.ops if step.name(op) in LOWERED for t in op.inputs}
    is_autocast = any(step.sites.strings[each] == "autocast" for each in step.sites.rows.landmark)
    is_float32 = "float32" in types and not types & {"bfloat16", "float16", "float64"}
    if is_float32 and not is_autocast and not names & UNPREDICTED:
        yield remedies.precision(step.levels.peak(Autocast(step).changes()), step.device)


@dataclass
class Copy:
    born: float
    died: float
    size: float


class Autocast:
    def __init__(self, step: Step) -> None:
        self._step, self._on_cuda = step, step.device != "cpu"
        self._low: set[Block] = set()
        self._low_ops: set[Op] = set()
        self._cast_by: dict[Block, set[Op]] = defaultdict(set)  # they save a copy, and not it
        self._cast_sizes: dict[Op, set[int]] = defaultdict(set)
        self._weights: dict[Block, dict[int, Copy]] = defaultdict(dict)  # by the next backward
        self._made: Changes = []
        self._other_types = {
            t.block for op in step.ops for t in op.inputs if step.dtype(t) != "float32"
        } | {b for b, s in step.window.saves.items() if step.sites.strings[s.dtype] != "float32"}

    def changes(self) -> Changes:
        step = self._step
        for op, following in zip(step.ops, [*step.ops[1:], None], strict=True):
            self._forward(op, following.at if following else op.at + 8)
        self._backward()
        sites = {block.site for block in self._low if step.phase(block) == "forward"}
        self._low |= {block for site in sites for block in step.from_last_step.get(site, ())}
        changed = [each for each in {*self._low, *self._cast_by} if each.device == step.device]
        changes = without(changed) + self._made
        for copy in (each for copies in self._weights.values() for each in copies.values()):
            changes += lives(copy.born, copy.died, copy.size)
        for block in changed:
            died = step.death_without(block, self._cast_by[block])
            changes += lives(block.born, died, block.size / (1 + (block in self._low)))
        return changes

    def _forward(self, op: Op, end: int) -> None:
        step, name = self._step, self._step.name(op)
        floats = [each for each in op.inputs if step.dtype(each) == "float32" and each.used > 4]
        made = [each for each in op.made if each not in self._other_types]
        if name in LOWERED:
            for tensor in (each for each in floats if each.block not in self._low):
                self._cast(op, tensor, tensor.used / 2, end)
            is_plain = name == ATTENTION and len(op.made) > MOST_IN_FUSED_ATTENTION
            self._low.update(made[-1:] if is_plain else made)
            self._low_ops.update([] if is_plain else [op])
        elif name == CROSS_ENTROPY and self._on_cuda and not self._was_converted(floats):
            if floats and floats[0].block in self._low and made:
                self._cross_entropy_on_cuda(op, max(made, key=lambda each: each.size))
        elif name in LOSSES or name == CROSS_ENTROPY or (self._on_cuda and name in WIDENED_ON_CUDA):
            for tensor in (each for each in floats if each.block in self._low):
                self._cast(op, tensor, tensor.used, end)
        elif floats:
            deciding = floats[:1] if name in FOLLOW_THEIR_FIRST or name.endswith("_") else floats
            if all(each.block in self._low for each in deciding):
                self._low.update(made)
                self._low_ops.add(op)

    def _cross_entropy_on_cuda(self, op: Op, log_softmax: Block) -> None:
        """log_softmax keeps its type, and nll_loss saves a wide copy of it."""
        self._low.add(log_softmax)
        self._low_ops.add(op)
        saved_until = min((self._step.ran(node) for _, node in op.saves), default=NEVER)
        died = min(saved_until, log_softmax.died)
        self._made += lives(log_softmax.born + 0.5, died, log_softmax.size)

    def _was_converted(self, floats: list[Input]) -> bool:
        """As by logits.float(), which allocates nothing while they are float32."""
        readers = self._step.readers
        return any(self._step.name(op) == "to" for each in floats[:1] for op in readers[each.block])

    def _cast(self, op: Op, tensor: Input, size: float, end: int) -> None:
        step, block = self._step, tensor.block
        nodes = [node for saved, node in op.saves if saved is block]
        died = min(max([end - 0.5, *map(step.ran, nodes)]), step.window.end)
        self._cast_by[block].add(op)
        self._cast_sizes[op].add(tensor.used)
        if block.role != Category.PARAMETERS:
            self._made += lives(op.at, died, size)
            return
        # Until the forward pass ends, each use of a weight shares one copy.
        copy = self._weights[block].setdefault(step.next_backward(op.at), Copy(op.at, died, size))
        copy.died = max(copy.died, died)

    def _backward(self) -> None:
        """A gradient has its tensor's type, but is first computed in the type of the op."""
        step, is_low = self._step, False
        owner = {block: op for op, blocks in step.made_in_backward_of.items() for block in blocks}
        for block in step.in_backward:
            if self._is_scratch_of_a_sum(block):
                continue
            op, ran = owner.get(block), step.ran(block.node)
            is_cast = bool(op and block.size in self._cast_sizes[op] and block.died > ran)
            is_low = op in self._low_ops if op else is_low
            half, widened = block.size / 2, ran + 0.1
            is_loss = op is not None and step.name(op) == CROSS_ENTROPY
            if op and is_loss and is_low and block is step.made_in_backward_of[op][0]:
                self._made += lives(ran, block.died, -half)  # nll_loss works in float32
            elif is_cast or block.role == Category.GRADIENTS:
                if is_low or is_cast:  # for a moment, it is there in both types
                    self._made += lives(widened, widened + 0.1, half)
                if is_low:
                    self._made += lives(block.born, widened, -half)
                elif is_cast:
                    self._made += lives(widened + 0.1, block.died, -half)
                is_low = not is_low and is_cast
            elif is_low:
                self._low.add(block)

    def _is_scratch_of_a_sum(self, block: Block) -> bool:
        """Which is float32 for any input."""
        is_brief = block.died < block.born + 4
        return self._on_cuda and is_brief and self._step.sites.op(block.site) == "aten::sum"
