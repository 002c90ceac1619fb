"""The watcher's figures, read whenever Prometheus scrapes."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Protocol

try:
    from prometheus_client import REGISTRY, CollectorRegistry, Metric
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
    from prometheus_client.registry import Collector
except ImportError as error:
    raise ImportError("watch(prometheus=...) needs: pip install prometheus-client") from error


class Watcher(Protocol):
    leaks_announced: int

    def live_bytes(self) -> dict[str, dict[str, int]]: ...


class WatcherCollector(Collector):
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def collect(self) -> Iterator[Metric]:
        live = GaugeMetricFamily(
            "graphtrace_live_bytes", "Live tensor memory", labels=["device", "phase"]
        )
        for device, phases in self._watcher.live_bytes().items():
            for phase, size in phases.items():
                live.add_metric([device, phase], size)
        yield live
        yield CounterMetricFamily(
            "graphtrace_leaks", "Leaks found", value=self._watcher.leaks_announced
        )


def register(watcher: Watcher, registry: CollectorRegistry | None) -> Callable[[], None]:
    """Returns the function that unregisters it."""
    chosen, collector = registry or REGISTRY, WatcherCollector(watcher)
    chosen.register(collector)

    def unregister() -> None:
        with contextlib.suppress(KeyError):
            chosen.unregister(collector)

    return unregister
