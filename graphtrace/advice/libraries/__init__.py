"""Settings of the trainers that we know, for when their own code runs out of memory."""

from graphtrace.advice.libraries import lightning, transformers
from graphtrace.advice.libraries.trouble import Trouble
from graphtrace.model.peak import Remedy


def settings_for(trouble: Trouble) -> list[str]:
    return [*transformers.settings_for(trouble), *lightning.settings_for(trouble)]


def setting_for(remedy: Remedy, files: set[str]) -> str:
    """What makes the same change, in the library that one of these files belongs to."""
    return transformers.setting_for(remedy, files) or lightning.setting_for(remedy, files)
