"""The sentences and rows for a peak, and for an out-of-memory error."""

from graphtrace.model import units
from graphtrace.model.peak import Category, Part, Peak, Remedy, Saving, Spot, Stage, Tensors
from graphtrace.model.places import Place, location
from graphtrace.model.report import Caught, OutOfMemory, Shortage
from graphtrace.reports.style import Page
from graphtrace.reports.wording import listed

LABELS = {Category.PARAMETERS: "weights", Category.LEFTOVERS: "leftovers from earlier"}
AT_FAILURE = "Changes that trade something, and roughly what this line would then need"
IN_PROFILE = "Changes that trade something, and the peak after each"
MOST_PINS, SMALL_SHARE = 3, 0.05


def when(stage: Stage, step: int) -> str:
    if stage == Stage.TRAINING:
        return f"in training step {step:,}"
    return f"in {stage}" + f" after step {step:,}" * bool(step)


def where(place: Place, module: str | None, library: Place | None) -> str:
    inner = [f"in {'layer ' * (module[0] in '*0123456789')}{module}"] if module else []
    inner += [f"at {location(library.file, library.line)}"] if library else []
    return location(place.file, place.line) + f" ({', '.join(inner)})" * bool(inner)


def spot(found: Spot) -> str:
    return where(found, found.module, found.library)


def highest(peak: Peak) -> str:
    reserved = f" ({units.size(peak.reserved)} reserved)" * (peak.device != "cpu")
    size = f"{units.size(peak.bytes)} on {peak.device}{reserved}"
    return f"Peak: {size}, {when(peak.stage, peak.step)}, at {spot(peak)}."


def label(category: Category) -> str:
    return LABELS.get(category, category.replace("_", " "))


def saving(found: Saving) -> str:
    size = units.size(found.peak_bytes)
    if not found.is_in_patch:
        return f"{found.message} This step's peak would be about {size}."
    return f"{found.message} " + (
        f"The peak falls to {size}." if found.bytes else "This helps with the next."
    )


def part_rows(parts: list[Part]) -> list[list[str]]:
    total = max(sum(part.bytes for part in parts), 1)
    return [
        [
            units.size(part.bytes),
            f"{part.bytes / total:.0%}",
            label(part.category),
            ", ".join(
                [p.path for p in part.pins if p.bytes > SMALL_SHARE * part.bytes][:MOST_PINS]
            ),
        ]
        for part in parts
        if part.bytes
    ]


def tensor_row(row: Tensors) -> list[str]:
    shape = "" if row.shape is None else f"{tuple(row.shape)} {row.dtype}"
    code = row.library.code if row.library else row.code
    return [units.size(row.bytes), f"{row.count:,} ×", shape or row.op or "", spot(row), code]


def title(facts: OutOfMemory) -> str:
    text = f"Out of memory on {facts.device}"
    if facts.requested:
        text += f", asking for {units.size(facts.requested)} with {units.size(facts.live)} live"
    if facts.process or facts.rank is not None:
        text += f" ({facts.process or f'rank {facts.rank}'})"
    return text + (f", at {where(facts.failed_at, None, facts.library)}" if facts.failed_at else "")


def card(facts: OutOfMemory) -> str:
    if not (found := facts.card):
        return ""
    shares = {
        "live": found.live,
        "cached": found.cached,
        "fragmented": found.fragmented,
        "in graph pools": found.graph_pools,
        "outside torch": found.outside,
        "free": found.free,
    }
    split = ", ".join(f"{units.size(size)} {name}" for name, size in shares.items() if size)
    is_capped = found.limit < 0.99 * (found.total - found.outside)
    cap = f" torch may use {units.size(found.limit)} of it." * is_capped
    return f"The card has {units.size(found.total)}: {split}.{cap}"


def verdict(facts: OutOfMemory) -> str:
    return f"Verdict: {cause(facts)}"


def cause(facts: OutOfMemory) -> str:
    names, size = listed(facts.paths or ["a holder"]), units.size(facts.blamed_bytes)
    sizes = {part.category: units.size(part.bytes) for part in facts.parts}
    match facts.verdict:
        case Shortage.LEAK:
            text = "a leak. Memory from earlier steps piled up until none was left."
        case Shortage.GROWTH:
            text = f"no leak, but {names} grew to {size}, until no memory was left."
        case Shortage.LEFTOVER:
            text = f"leftovers. {size} is kept only by {names}, which will not be read again."
        case Shortage.MODEL:
            text = (
                f"the model does not fit, whatever the batch. It needs at least {size}. So far, "
                f"weights take {sizes[Category.PARAMETERS]}, gradients {sizes[Category.GRADIENTS]} "
                f"and optimizer state {sizes[Category.OPTIMIZER_STATE]}."
            )
        case Shortage.FRAGMENTATION:
            pins = f" Those segments are pinned by {names}." * bool(facts.paths)
            text = f"fragmentation. {units.size(facts.unused)} is free, but in segments that are "
            text += f"partly in use.{pins}"
        case Shortage.OUTSIDE:
            text = f"outside torch. Another process or library has {size} of the card."
        case Shortage.STEP:
            text = "no leak, but one step that is too big." + _earlier_steps(facts)
    return text


def _earlier_steps(facts: OutOfMemory) -> str:
    if not facts.earlier_peak:
        return ""
    changes = (
        f" `{each.path}` has shape {tuple(each.now)}, and had {tuple(each.before)}."
        for each in facts.shape_changes[:2]
    )
    fitted = f" The earlier steps fitted, with a peak of {units.size(facts.earlier_peak)}."
    return fitted + "".join(changes)


def fixes(facts: OutOfMemory) -> list[str]:
    lacking = units.size(facts.lacking or facts.requested)
    match facts.verdict:
        case Shortage.LEAK:
            own = []
        case Shortage.GROWTH if facts.card and facts.blamed_bytes == facts.card.graph_pools:
            own = [
                "Each CUDA graph keeps a pool of its own. Share one, with torch.cuda.graph(g, "
                "pool=...), or pad inputs to fewer shapes."
            ]
        case Shortage.GROWTH:
            own = ["Keep less in it, or keep it on another device."] * (not facts.settings)
        case Shortage.LEFTOVER:
            own = [
                f"Write `{each.statement}` just {'after' if each.is_after else 'before'} "
                f"{location(each.file, each.line)}: {each.code}"
                for each in facts.deletions
            ]
        case Shortage.MODEL:
            own = [
                f"Free at least {lacking}: use an optimizer with less state, train fewer weights, "
                "keep them in bfloat16, or shard them with FSDP."
            ]
        case Shortage.FRAGMENTATION if facts.expandable_would_help is False:
            own = [
                "Expandable segments would not help, since the gaps are smaller than their pages. "
                "Make what lasts before what is temporary, or move it to the CPU."
            ]
        case Shortage.FRAGMENTATION:
            own = ["Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."]
        case Shortage.OUTSIDE:
            own = [
                f"Free at least {lacking} there, or use another device. nvidia-smi lists processes."
            ]
        case Shortage.STEP:
            share = facts.lacking / max(facts.blamed_bytes, 1)
            by = f" ({share:.0%} of what it has made so far)" * (share >= 0.01)
            others = "one of the changes below" if facts.remedies else "mixed precision"
            own = [f"The step needs at least {lacking} less{by}. Try a smaller batch, or {others}."]
    return own + facts.settings


def caught(errors: Caught) -> str:
    count = units.counted(errors.count, "out-of-memory error")
    return f"The job caught {count}." + " The largest:" * bool(errors.largest)


def next_command(facts: OutOfMemory) -> str:
    if not facts.fit_command:
        return ""
    return (
        f"For the largest batch that fits, run `{facts.fit_command}` with the script's other "
        "arguments: {n} goes where the batch size does."
    )


def write_remedies(page: Page, title: str, remedies: list[Remedy]) -> None:
    if remedies:
        page.gap()
        page.line((title, "title"))
    for each in remedies:
        page.table([[units.size(each.peak_bytes).rjust(8), each.change]])
        page.paragraph(each.cost, indent=12)
        for line in (each.setting or each.code).splitlines():
            page.line(" " * 14, (line, "good"))


def write_out_of_memory(page: Page, facts: OutOfMemory) -> None:
    page.line((title(facts), "bad"))
    page.paragraph(card(facts))
    page.gap()
    page.table(part_rows(facts.parts), (0, 1))
    page.gap()
    page.paragraph(verdict(facts))
    for fix in fixes(facts):
        page.paragraph(f"Fix: {fix}", style="good")
    page.paragraph(next_command(facts))
    write_remedies(page, AT_FAILURE, facts.remedies)
    if facts.largest:
        page.gap()
        page.line(("Largest tensors at that moment", "title"))
        page.table(list(map(tensor_row, facts.largest)), (0, 1))
    page.gap()
