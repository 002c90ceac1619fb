"""Doing without the two kinds of tensor that often dwarf the rest: logits and attention scores."""

from collections.abc import Iterator

from graphtrace.advice import remedies
from graphtrace.model.peak import Category, Remedy
from graphtrace.peak.blocks import Block, Op
from graphtrace.peak.levels import Changes, lives, without
from graphtrace.remedies.step import Step

PRODUCTS = {"matmul", "bmm", "baddbmm", "einsum"}
HEADS = {"linear", "addmm", "matmul", "mm"}
LOSSES = {"cross_entropy_loss", "log_softmax"}
LONGEST_CHAIN = 8
NEARLY = 0.75  # a shifted copy of the logits is a little smaller


def _sources(step: Step, op: Op, wanted: set[str]) -> list[Op]:
    """The ops that lead from one of these kinds to `op`'s first input, each keeping its size."""
    chain, size = [op], op.inputs[0].used if op.inputs else 0
    while size and len(chain) < LONGEST_CHAIN:
        inputs = (
            each for each in chain[-1].inputs if size * NEARLY <= each.block.size <= size / NEARLY
        )
        makers = [found for each in inputs if (found := step.maker.get(each.block))]
        if not makers:
            break
        chain.append(makers[0])
        if step.name(makers[0]) in wanted:
            return chain[::-1]
    return []


def _continued_to_product(step: Step, chain: list[Op], size: int) -> list[Op]:
    """Follows the last op's result of this size to the product that reads it, if one does."""
    while chain and step.name(chain[-1]) not in PRODUCTS and len(chain) < 2 * LONGEST_CHAIN:
        last = chain[-1]
        results = (block for block in last.made if block.size == size)
        readers = (op for block in results for op in step.readers.get(block, ()))
        following = next((op for op in readers if op.made and op.at > last.at), None)
        chain = [*chain, following] if following else []
    return chain


def _as_large(step: Step, chain: list[Op], size: int) -> list[Block]:
    """What the chain makes of this size, in forward and in backward, and made in the last step."""
    made = [block for op in step.ops_from(chain[0], chain[-1]) for block in op.made]
    made += step.made_in_backward(chain)
    sites = {each.site for each in made}
    made += [block for site in sites for block in step.from_last_step.get(site, ())]
    return [each for each in made if each.size >= NEARLY * size and each.role != Category.GRADIENTS]


def chunked_loss(step: Step) -> Iterator[Remedy]:
    changes: Changes = []
    for op in (each for each in step.ops if step.name(each) in LOSSES):
        chain = _sources(step, op, HEADS)
        if not chain or not (span := step.backward_span(chain)) or len(chain[0].inputs) < 2:
            continue
        logits = op.inputs[0].used
        hidden = min(chain[0].inputs, key=lambda each: each.block.role == Category.PARAMETERS)
        weight_bytes = max(each.used for each in chain[0].inputs if each is not hidden)
        made = step.made_in_backward_of.get(chain[0], [])
        grads = [each for each in made if each.size in (weight_bytes, hidden.used)]
        trains = any(each.size == weight_bytes for each in grads)
        changes += without(set(_as_large(step, chain, logits)).difference(grads))
        # Each chunk is computed again in backward, while the head's gradient adds up.
        part, gradient = logits / remedies.CHUNKS, weight_bytes * trains
        most = max(3 * part + gradient, part + 2 * gradient) + hidden.used
        changes += lives(span[0] - 0.2, span[0] - 0.1, most) + lives(op.at, op.at + 0.5, 2 * part)
    if changes:
        yield remedies.chunked_loss(step.levels.peak(changes))


def fused_attention(step: Step) -> Iterator[Remedy]:
    changes: Changes = []
    place = None
    for op in (each for each in step.ops if step.name(each) == "softmax" and each.made):
        size = op.made[-1].size
        chain = _continued_to_product(step, _sources(step, op, PRODUCTS), size)
        if not chain or not (span := step.backward_span(chain)):
            continue
        if step.device == "cpu" and any("dropout" in step.name(each) for each in chain):
            return  # the CPU has no fused kernel with dropout
        ends = {chain[0], chain[-1]}
        operands = {
            t.block for e in ends for t in e.inputs if t.block.size != size or e is chain[0]
        }
        result = chain[-1].made[-1]
        sizes = {t.used for e in ends for t in e.inputs if t.block in operands}
        gradients = [
            b for e in ends for b in step.made_in_backward_of.get(e, ()) if b.size in sizes
        ]
        scores = {b for b in _as_large(step, chain, size // 4) if b.size in (size, size // 4)}
        scores -= {*operands, result, *gradients}
        copies = [b for e in ends for b in e.made if b.size in sizes and b is not result]
        changes += without({*scores, *copies})
        for block in operands:  # the fused kernel saves them as they are
            changes += lives(block.died, span[1], block.size)
        place = place or step.sites.origin(op.made[-1].site)
    if changes:
        yield remedies.fused_attention(step.levels.peak(changes), place)
