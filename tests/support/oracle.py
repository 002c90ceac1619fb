from collections import Counter

import graphtrace
from graphtrace.runtime.capture import sites_of
from graphtrace.runtime.native.loader import extension
from graphtrace.snapshots.schema import Event
from graphtrace.snapshots.wire import Message


def bytes_by_op(step, deep):
    with graphtrace.trace(deep=deep):
        step()  # so that the measured call runs on the caches
        extension().start_log(False)
        step()
        message, names = Message.of(extension().drain_log()), Message.of(extension().log_names())
        extension().stop_log()
    sites, events, totals = sites_of(names), message.table("events"), Counter()
    allocated = events["kind"] == Event.ALLOCATED
    for site, size in zip(events["site"][allocated], events["size"][allocated], strict=True):
        totals[sites.op(site)] += int(size)
    return totals


def assert_ops_match_record_function(step):
    """Light tracing reads the native stack; deep tracing asks RecordFunction."""
    step()
    light, deep = bytes_by_op(step, False), bytes_by_op(step, True)
    assert light == deep, (light - deep, deep - light)
    assert len(light) > 1
