"""Follows the event log as it comes, and keeps only what the highest peak needs."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from graphtrace.model.peak import Category
from graphtrace.peak.blocks import Block, Cause, Input, Op, Save, Window
from graphtrace.peak.outlook import Outlook
from graphtrace.snapshots.decode import device_name
from graphtrace.snapshots.heap import Heap
from graphtrace.snapshots.schema import Array, Event
from graphtrace.source.edits import ClearSooner

LONGEST_WINDOW = 400_000  # events
COLUMNS = ("kind", "address", "size", "device", "site", "lines", "node", "shape", "dtype")
ALLOCATED, FREED, SAVED = map(int, (Event.ALLOCATED, Event.FREED, Event.SAVED))
OP, INPUT = int(Event.OP), int(Event.INPUT)
NEARLY_HIGHEST = 0.99  # of two such steps the later is the more usual


@dataclass
class Device:
    live: int = 0
    is_rising: bool = False
    last: Block | None = None  # the latest allocation
    peak: int = -1
    peak_at: int = -1
    peak_site: int = -1
    window: Window | None = None  # that the peak is in
    training: Window | None = None  # the highest that ran backward
    highest_with_no_graph: dict[int, int] = field(default_factory=dict)  # by the allocating site
    outlook: Outlook = field(default_factory=Outlook)


class Replay:
    def __init__(self, before: Heap) -> None:
        self.live: dict[int, Block] = {}
        self.devices: dict[str, Device] = defaultdict(Device)
        self.position, self.window = 0, Window(0, 0)
        self.place: Hashable = ()  # the user's lines that are running
        self.needed: set[Cause] = set()  # changes that the run has shown to be wrong
        self.last_step_of_site: dict[int, int] = {}
        self.has_new_gradients = self.ran_backward = False
        self._is_in_node = self._has_just_run_node = False  # with nothing allocated since
        self._op: Op | None = None
        self._node_began = 0
        self._savers: dict[int, list[Save]] = {}
        buffers = before.buffers
        columns = (buffers.address, buffers.size, buffers.device)
        for address, size, device in zip(*(each.tolist() for each in columns), strict=True):
            block = self.live[address] = Block(size, before.strings[device])
            self.devices[block.device].live += size
        self.forget_peaks()

    def forget_peaks(self) -> None:
        """So that only what comes from now on is explained."""
        for device in self.devices.values():
            device.peak, device.training = -1, None
            device.outlook.forget_moments()
            self._settle(device)
            device.highest_with_no_graph.clear()

    def play(self, events: dict[str, Array]) -> None:
        live = self.live
        for kind, address, size, device, site, lines, node, shape, dtype in zip(
            *(events[name].tolist() for name in COLUMNS), strict=True
        ):
            self.position += 1
            if kind == ALLOCATED:
                block = Block(size, device_name(device), site, node, self.position)
                self._allocate(address, block)
            elif kind == FREED:
                self._free(address)
            elif kind == OP:
                self._op = Op(shape, self.position)
                self.window.ops.append(self._op)
            elif kind == INPUT:
                if self._op and address in live:
                    self._op.inputs.append(Input(live[address], size, shape, dtype))
            elif kind != SAVED:
                self._note(kind, live.get(address), lines, node)
            elif address in live:
                self._save(
                    live[address], Save(self.position, site, shape, dtype, size), lines, node
                )
        self._settle_all()
        if self.position - self.window.start > LONGEST_WINDOW:
            self._begin_window(self.window.step)

    def could_free(self, address: int, causes: Iterable[Cause]) -> None:
        """From now on, the block would be gone if all these changes were made."""
        if block := self.live.get(address):
            self.devices[block.device].outlook.add_way(block, frozenset(causes))

    def blocks_of(self, name: str) -> list[Block]:
        """Those that lived in the window of this device's peak."""
        window = self.devices[name].window
        assert window
        blocks = (*window.ended, *self.live.values())
        return [each for each in blocks if each.device == name and each.born <= window.end]

    def _allocate(self, address: int, block: Block) -> None:
        if address in self.live:  # its owner freed it behind the allocator's back
            self._free(address)
        self.live[address], device = block, self.devices[block.device]
        block.step = self.last_step_of_site[block.site] = self.window.step
        device.live += block.size
        if self._op:
            self._op.made.append(block)
        device.is_rising, device.last, self._has_just_run_node = True, block, False

    def _settle(self, device: Device) -> None:
        """Before anything that lowers memory."""
        device.is_rising = False
        device.outlook.note(self.place, device.live)
        if last := device.last:
            peaks, highest = self.window.peaks, device.highest_with_no_graph
            peaks[last.device] = max(peaks.get(last.device, 0), device.live)
            if not self._savers:
                highest[last.site] = max(highest.get(last.site, 0), device.live)
        if device.live > device.peak:
            device.peak, device.window = device.live, self.window
            device.peak_at = max(device.last.born if device.last else -1, self.window.start)
            device.peak_site = device.last.site if device.last else -1

    def _settle_all(self) -> None:
        for device in self.devices.values():
            if device.is_rising:
                self._settle(device)

    def _free(self, address: int) -> None:
        if not (block := self.live.pop(address, None)):
            return
        device = self.devices[block.device]
        if device.is_rising:
            self._settle(device)
        device.live -= block.size
        device.outlook.remove(block)
        block.died = self.position
        self.window.ended.append(block)
        if device.window and device.window is not self.window and block.born <= device.window.end:
            device.window.ended.append(block)
        if save := block.save:
            self._forget(save)
            # A custom Function's inputs are logged under another node, so this is all that tells.
            if self._is_in_node or self._has_just_run_node:
                save.released = min(save.released, self.position)

    def _forget(self, save: Save) -> None:
        for node in save.nodes:
            if others := [each for each in self._savers.pop(node, []) if each is not save]:
                self._savers[node] = others

    def _save(self, block: Block, new: Save, lines: int, node: int) -> None:
        save = self.window.saves.setdefault(block, new)
        if save is not new:
            save.used, save.released = save.used + new.used, new.released
        elif block.save:  # a graph that is never run would otherwise stay here
            self._forget(block.save)
        block.save = save
        if self._op:
            self._op.saves.append((block, node))
        save.nodes.add(node)
        if lines not in save.lines:
            save.lines |= {lines}
        self._savers.setdefault(node, []).append(save)

    def _note(self, kind: int, block: Block | None, lines: int, node: int) -> None:
        match kind:
            case Event.STEP:
                self._begin_window(self.window.step + 1)
            case Event.RUNNING:
                self._is_in_node, self._op, self._node_began = True, None, self.position
            case Event.RAN:
                self._is_in_node = False
                self.window.began[node], self.window.ran[node] = self._node_began, self.position
                self.window.ran_backward = self.ran_backward = self._has_just_run_node = True
                self.needed.update([lines] if node else [])  # AccumulateGrad has no lines
                for save in self._savers.pop(node, ()):
                    save.nodes.discard(node)
                    save.released = save.released if save.nodes else self.position
            case Event.PRINTED:  # a tensor shows its grad_fn
                self.needed.add(lines)
                for waiting in self._savers.values():
                    self.needed.update(*(save.lines for save in waiting))
            case Event.ONLY_SAVED if block and block.save:
                self._settle_all()
                block.only_saved_at = self.position
                self.devices[block.device].outlook.add_way(block, frozenset(block.save.lines))
            case Event.GRADIENT | Event.GRADIENT_READ if block:
                block.role = Category.GRADIENTS
                self.has_new_gradients |= kind == Event.GRADIENT
                self.needed.update(c for way in block.ways for c in way if type(c) is ClearSooner)

    def _begin_window(self, step: int) -> None:
        self.close_window()
        self.window.end, self.window = self.position, Window(step, self.position)
        self._op = None

    def close_window(self) -> None:
        """Keeps it as the training step of each device where it is nearly the highest."""
        self._settle_all()
        window = self.window
        for name, peak in window.peaks.items() if window.ran_backward else ():
            known = self.devices[name].training
            if not known or peak >= NEARLY_HIGHEST * known.peaks[name]:
                self.devices[name].training = window
                window.blocks = [*window.ended, *self.live.values()]
