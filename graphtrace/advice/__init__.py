"""The cause and the fix, in the user's own names. One rule a cause; the first that fits wins."""

from graphtrace.advice import cycles, graphs, host, machinery, native, variables
from graphtrace.advice.case import Advice, Case, Rule

RULES: tuple[Rule, ...] = (
    *host.RULES,
    *native.RULES,
    *cycles.RULES,
    *machinery.RULES,
    *graphs.RULES,
    *variables.RULES,
)


def advise(case: Case) -> Advice:
    advice = next(advice for rule in RULES if (advice := rule(case)))
    return advice if case.can_be_fixed else Advice(advice.cause)
