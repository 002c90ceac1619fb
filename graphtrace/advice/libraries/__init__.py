"""Settings of the trainers that we know, for when their own code runs out of memory."""

from graphtrace.advice.libraries import lightning, transformers
from graphtrace.advice.libraries.trouble import Trouble


def settings_for(trouble: Trouble) -> list[str]:
    return [*transformers.settings_for(trouble), *lightning.settings_for(trouble)]
