"""The remedies that help, lowest peak first."""

from graphtrace.advice import remedies
from graphtrace.model.peak import Remedy
from graphtrace.peak.replay import Replay
from graphtrace.remedies import checkpoint, large_tensors, optimizer, precision
from graphtrace.remedies.step import Step
from graphtrace.snapshots.sites import Sites


def for_run(replay: Replay, device: str, sites: Sites, most_bytes: int | None) -> list[Remedy]:
    """Of its highest training step. Loading and evaluation keep their own peak."""
    if not (window := replay.devices[device].training):
        return []
    step, highest = Step(window, device, sites), replay.devices[device].highest_with_no_graph
    own = {each.site for each in step.blocks if each.born > window.start}
    floor = max((peak for site, peak in highest.items() if site not in own), default=0)
    found = [
        *checkpoint.find(step, most_bytes),
        *precision.find(step),
        *large_tensors.chunked_loss(step),
        *large_tensors.fused_attention(step),
    ]
    for each in found:
        each.peak_bytes = max(each.peak_bytes, floor)
        each.peak_bytes_by_count = [max(peak, floor) for peak in each.peak_bytes_by_count]
    found += optimizer.find(step, floor)
    frames = (frame for site in {each.site for each in step.blocks} for frame in sites.stack(site))
    return remedies.ranked(found, replay.devices[device].peak, frames)
