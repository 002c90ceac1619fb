"""Advice for variables that keep plain tensors. The last rule fits everything."""

from graphtrace.advice.case import SAME, Advice, Case


def scalar_on_a_buffer(case: Case) -> Advice | None:
    if case.kind != "view" or not case.holds_scalars_on_buffers:
        return None
    method = "clone" if case.needs_tensors else "item"
    return Advice(
        f"{case.name} keeps scalars, and each keeps the whole buffer that it came from. On the "
        "CPU, a loss such as mse_loss reduces in such a buffer, and detach() does not copy.",
        f"store the {method}() of each.",
        SAME,
        case.with_value(method),
    )


def small_view(case: Case) -> Advice | None:
    if case.kind != "view":
        return None
    is_array = case.target_type == "ndarray"
    return Advice(
        f"{case.name} keeps slices, and a slice keeps the whole buffer that it was cut from. "
        "detach(), and cpu() of a CPU tensor, do not copy.",
        f"store a {'copy' if is_array else 'clone'}() of the slice.",
        SAME,
        case.with_value("copy" if is_array else "clone"),
    )


def parameters(case: Case) -> Advice | None:
    if not case.is_parameters or case.piles:
        return None
    return Advice(f"{case.name} holds parameters, and their gradients if they have any.")


def tensors_in_use(case: Case) -> Advice | None:
    if case.is_leak:
        return None
    if case.piles and case.bound:
        return Advice(f"{case.name} keeps its items, and stops growing at {case.bound:,} items.")
    return Advice(f"{case.name} refers to this memory.")


def entries_pile_up(case: Case) -> Advice | None:
    if not case.piles or not case.is_mapping:
        return None
    return Advice(
        f"{case.name} gains entries and loses none.",
        "pop() each entry once it is used, or drop the oldest when there are too many, or store "
        "only the numbers that you need.",
        SAME,
    )


def tensors_pile_up(case: Case) -> Advice | None:
    if not case.piles:
        return None
    if case.holds_scalars and not case.needs_tensors:
        return Advice(
            f"{case.name} keeps scalar tensors, and each takes a block and several objects.",
            "store the item() of each, or the tolist() of their torch.stack().",
            SAME,
            case.with_value("item"),
        )
    bound = " bound it as collections.deque(maxlen=...) does," * (case.container_type == "list")
    return Advice(
        f"{case.name} keeps every item that it is given.",
        f"remove items once they are used,{bound} or store only the numbers that you need.",
        SAME,
    )


def linked_objects(case: Case) -> Advice | None:
    if not case.link:
        return None
    return Advice(
        f"{case.name} leads through `.{case.link}` to the one before it, and so to them all.",
        f"copy what you need from the older ones, and set `.{case.link}` to None.",
        SAME,
    )


def plain_reference(case: Case) -> Advice | None:
    if case.store and case.store.reads_itself:
        cause = f"Each {case.name} keeps all of the one before."
        return Advice(cause, "keep only the part that you still need.", SAME)
    cause = f"{case.name} refers to this memory."
    return Advice(cause, "delete it, or set it to None, once you are done.", SAME)


RULES = (
    scalar_on_a_buffer,
    small_view,
    parameters,
    tensors_in_use,
    entries_pile_up,
    tensors_pile_up,
    linked_objects,
    plain_reference,
)
