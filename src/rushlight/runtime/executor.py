"""A plan loaded on a device. It evaluates integers and records dispatches, and knows no op."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from rushlight.core.dtypes import Array
from rushlight.core.errors import DeviceError, Error, InputError
from rushlight.core.workers import Workers
from rushlight.plan import schema
from rushlight.plan.schema import Method, Plan, Port, Role, Weights
from rushlight.plan.storage import ALIGNMENT, Storage, encode, joined
from rushlight.runtime.calls import Fed, InputChecker
from rushlight.runtime.flow import follow
from rushlight.runtime.gpu import Gpu
from rushlight.runtime.native.commands import Copy, Pass, Reading
from rushlight.runtime.owned import Allocation, OwnedBuffers
from rushlight.runtime.recordings import Recorder, Recording
from rushlight.runtime.results import Pending, Readings, raise_faults
from rushlight.runtime.staging import Staging
from rushlight.runtime.uploads import LARGEST_QUEUED_WRITE, Uploader, batches

_COPIERS = 4  # More threads copy no faster, since memory is then the limit.
_MOST_UNAWAITED = 64  # Of a loop's submissions. Ctrl-C cannot take back what is queued.
_HALF_WRITTEN = "an interrupted call left the program's state half written; call reset() to start again"
_NOTHING = Recording((), [[]])


class Executable:
    """A plan's buffers and pipelines. They are freed by `close`, or when nothing refers to it.

    Through `pool`, executables on one device share the buffers that have equal keys.
    """

    def __init__(
        self, gpu: Gpu, plan: Plan, weights: Weights, pool: MutableMapping[str, Allocation] | None = None
    ) -> None:
        self.gpu = gpu
        self.plan = plan
        self.state_is_whole = True
        """False from an interruption that left some of the state written and some not, until `reset`."""
        self._initial = {b.key: weights[b.key] for b in plan.buffers if b.role is Role.STATE and b.key}
        self._has_state = any(buffer.role is Role.STATE for buffer in plan.buffers)
        self._read_on_device = _buffers_in_use(plan)
        self._checkers = {name: InputChecker(method) for name, method in plan.methods.items()}
        self._symbols_sent: Sequence[int] = ()
        self._owned = OwnedBuffers(gpu)
        self._staging = Staging(gpu, self._owned)
        self._turn_lock = threading.RLock() if any(method.flow for method in plan.methods.values()) else None
        self._pooled = None if pool is None else dict(pool.items())
        try:
            # Its threads write to mapped memory, so they must end before any buffer is freed.
            with Workers(_COPIERS, "upload") as copiers:
                self._load(weights, copiers)
        except BaseException:
            self.close()
            raise
        if pool is not None and self._pooled:
            pool.update(self._pooled)

    def _load(self, weights: Weights, copiers: Executor) -> None:
        """Buffers are made, bound and filled while the shaders compile."""
        plan, gpu = self.plan, self.gpu
        filled = self._pooled or {}
        keys = {i: b.key for i, b in enumerate(plan.buffers) if b.key is not None and b.key not in filled}
        is_large = plan.weight_bytes > LARGEST_QUEUED_WRITE
        with gpu.in_use():
            gpu.reserve(sum(buffer.size for buffer in plan.buffers if buffer.key not in filled))
            with gpu.pipelines.compiling(plan.shaders) as compiling:
                self._create_buffers()
                groups = {name: self._bind(method) for name, method in plan.methods.items()}
                uploader = Uploader(gpu, self._owned, 2 if is_large else 0, copiers.map)
                unsent = batches((self.buffers[buffer], _read(weights, key)) for buffer, key in keys.items())
                while not all(future.done() for future in compiling) and (batch := next(unsent, None)):
                    uploader.send(batch)
        for batch in unsent:  # Reading a checkpoint can be slow, so other threads get their turns.
            with gpu.in_use():
                uploader.send(batch)
        uploader.close()
        pipelines = [future.result() for future in compiling]
        self._recorders = {name: Recorder(m, pipelines, groups[name]) for name, m in plan.methods.items()}

    def _create_buffers(self) -> None:
        plan, create = self.plan, self._owned.create
        if (found := self._pooled) is not None:
            keyed = {buffer.key: buffer.size for buffer in plan.buffers if buffer.key is not None}
            self._pooled = {key: found.get(key) or Allocation(self.gpu, size) for key, size in keyed.items()}
        pooled = self._pooled or {}
        self.buffers = [
            pooled[b.key].buffer if b.key in pooled else create(b.size, "STORAGE|COPY_SRC|COPY_DST")
            for b in plan.buffers
        ]
        symbols = max((len(method.symbols) for method in plan.methods.values()), default=0)
        self._symbols = create(Storage.I32.nbytes(symbols), "UNIFORM|COPY_DST")
        flags = max((b.size for b in plan.buffers if b.role is Role.FAULT), default=0)
        self._zeros = create(flags, "COPY_SRC") if flags else None

    def _bind(self, method: Method) -> list[Any]:
        """A bind group for each dispatch."""

        @cache  # A step's routes mostly bind the same buffers.
        def bind_group(writes: tuple[bool, ...], buffers: tuple[int, ...]) -> Any:
            return self.gpu.pipelines.bind(writes, [self._symbols, *(self.buffers[b] for b in buffers)])

        return [bind_group(self.plan.shaders[d.shader].writes, d.buffers) for d in method.dispatches]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with self.gpu.in_use():
            self._require_open()
            yield

    def _turn(self) -> AbstractContextManager[object]:
        """Keeps other calls out. One with a flow waits midway, and lets other programs have the device."""
        return self._turn_lock or self.in_use()

    def close(self) -> None:
        self._owned.close()
        self._recorders = {}
        self._pooled = None

    def reset(self) -> None:
        """Put the state back to its start."""
        with self._turn(), self.in_use():
            self.state_is_whole = False
            for buffer, handle in zip(self.plan.buffers, self.buffers, strict=True):
                if buffer.role is Role.STATE:
                    start = self._initial[buffer.key]() if buffer.key else [np.zeros(buffer.size, np.uint8)]
                    self.gpu.upload(handle, joined(start))
            self.state_is_whole = True

    def manual_seed(self, seed: int) -> None:
        """Start the random numbers afresh. Without random ops there is nothing to do."""
        if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**64:
            raise InputError(f"a seed must be an integer from 0 to 2**64 - 1, not {seed!r:.40}")
        with self._turn(), self.in_use():
            if self.plan.random_key is not None:
                self.gpu.upload(self.buffers[self.plan.random_key], np.array([seed], "<u8").view(np.uint8))

    def poison_scratch(self) -> None:
        """Fill scratch memory with NaN, so that a test sees any read of what was never written."""
        with self.in_use():
            for buffer, handle in zip(self.plan.buffers, self.buffers, strict=True):
                if buffer.role is Role.SCRATCH:
                    self.gpu.upload(handle, np.full(buffer.size, 0xFF, np.uint8))

    def submit(
        self,
        name: str,
        inputs: Sequence[Array | Fed],
        outputs: Collection[int] | None = None,
        feed: Mapping[int, int] | None = None,
        *,
        keep: bool = False,
        is_idle: bool = False,
    ) -> Pending:
        """Start a call. It waits for the device only where the method's flow reads from it.

        `outputs` lists the results to read back. `feed` maps results to the inputs that they become, on
        the device, for a later call that passes `Fed`. With `keep`, the results are `Tensor`s instead.
        The device gets a head start if it `is_idle`, or if Ctrl-C can leave no state half written.
        """
        method, feed = self.plan.methods[name], feed or {}
        read = range(len(method.outputs)) if outputs is None else outputs
        wanted = frozenset([*read, *feed])
        with self._turn():
            if method.flow:
                registers, recording = self._follow(name, self._take_inputs(name, inputs), wanted)
            else:
                registers, recording = self._record(name, inputs, wanted)
                if is_idle or not (self._has_state or keep):
                    recording = recording.with_head_start
            return self._finish(method, registers, recording, read, feed, keep=keep)

    def repeat(
        self,
        name: str,
        inputs: Sequence[Array | Fed],
        outputs: Collection[int],
        feed: Mapping[int, int],
        later: Mapping[int, Array],
    ) -> Pending:
        """As `submit`, with further calls in the same submission, which spares the host much of their cost.

        `later` has some inputs' values for those calls, stacked. Nothing checks them, and no size may depend
        on them. The results are stacked too.
        """
        method = self.plan.methods[name]
        assert not method.flow
        rows = {
            self.buffers[method.inputs[i].buffer]: encode(x, method.inputs[i].storage).reshape(len(x), -1)
            for i, x in later.items()
        }
        with self.in_use():
            registers, recording = self._record(name, inputs, frozenset([*outputs, *feed]))
            return self._finish(method, registers, recording, outputs, feed, later=self._staging.hold(rows))

    def begin(
        self,
        name: str,
        inputs: Sequence[Array | Fed],
        outputs: Collection[int],
        feed: Mapping[int, int],
        late: int,
    ) -> Callable[[], Pending]:
        """As `submit`, but it stops before the first dispatch that reads the input `late`.

        `write_input` may then change that. The function submits the rest, and no other call may come first.
        """
        method = self.plan.methods[name]
        if method.flow:
            return partial(self.submit, name, inputs, outputs, feed)
        with self.in_use():
            registers, recording = self._record(name, inputs, frozenset([*outputs, *feed]))
            buffer, dispatches = method.inputs[late].buffer, method.dispatches
            reads_it = [buffer in dispatches[position].buffers for position, _ in recording.chosen]
            early, rest = recording.cut([*reads_it, True].index(True))
            for launches in early:
                self.gpu.submit(launches, [])
        return partial(self._finish, method, registers, rest, outputs, feed)

    def _record(
        self, name: str, inputs: Sequence[Array | Fed], wanted: frozenset[int]
    ) -> tuple[list[int], Recording]:
        """Take the inputs of a method that has no flow, and choose its dispatches."""
        registers = self._take_inputs(name, inputs)
        return registers, self._recorders[name].record(registers, wanted, self.gpu.flops_per_submission)

    def _take_inputs(self, name: str, inputs: Sequence[Array | Fed]) -> list[int]:
        """Check and write them. Gives the call's registers."""
        registers = self._checkers[name](inputs)
        with self.in_use():
            if not self.state_is_whole:
                raise DeviceError(_HALF_WRITTEN)
            self._write_inputs(self.plan.methods[name], inputs, registers)
        return registers

    def _follow(self, name: str, registers: list[int], wanted: frozenset[int]) -> tuple[list[int], Recording]:
        """Run a method's flow. Gives the last registers, and a recording with nothing left to submit."""
        method, unawaited = self.plan.methods[name], 0
        chosen: list[tuple[int, str]] = []

        def run(steps: schema.Run, registers: list[int]) -> None:
            nonlocal unawaited
            with self.in_use():
                recording = (
                    self._recorders[name].part(steps).record(registers, wanted, self.gpu.flops_per_submission)
                )
                chosen.extend(recording.chosen)
                self._write_symbols(method, registers)
                for launches in recording.submissions:
                    self.gpu.submit(launches, [])
            if (unawaited := unawaited + 1) >= _MOST_UNAWAITED:
                with self.in_use():
                    fence = self._fence()
                self.collect(fence)
                unawaited = 0

        def read(buffer: int) -> int:
            nonlocal unawaited
            unawaited = 0
            with self.in_use():
                readings = self._run_and_read(
                    _NOTHING, {buffer: 4, **self._faults(method.fault)}, [[]], method.fault
                )
            data = self.collect(readings)
            raise_faults(self.plan, method, data)
            return int.from_bytes(data[buffer][:4], "little", signed=True)

        try:
            return follow(method, registers, run, read), replace(_NOTHING, chosen=chosen)
        except (KeyboardInterrupt, InputError):
            self.state_is_whole = not any(
                _writes_state(self.plan, method.dispatches[i]) for i, _ in set(chosen)
            )
            with self.in_use():
                self.gpu.submit([], self._clearing(method.fault))
            raise

    def _finish(
        self,
        method: Method,
        registers: Sequence[int],
        recording: Recording,
        read: Collection[int],
        feed: Mapping[int, int],
        *,
        keep: bool = False,
        later: Sequence[list[Copy]] = (),
    ) -> Pending:
        """Submit a recording, with the copies that take its results where they are wanted.

        It runs again for each of `later`, after those copies.
        """
        ports = {i: port for i, port in enumerate(method.outputs) if isinstance(port, Port)}
        sizes = {i: _live_bytes(ports[i], registers) for i in (*read, *feed) if i in ports}
        # Outputs may share a buffer, and then the longest wins.
        fetched = {ports[i].buffer: sizes[i] for i in sorted(filter(sizes.get, read), key=sizes.__getitem__)}
        kept_sizes, fetched = (fetched, {}) if keep else ({}, fetched)
        fault = method.fault if recording.may_fault else None
        fetched |= self._faults(fault)
        with self.in_use():
            feeds = [
                Copy(self.buffers[ports[i].buffer], self.buffers[method.inputs[target].buffer], sizes[i])
                for i, target in feed.items()
            ]
            kept = {buffer: Allocation(self.gpu, size) for buffer, size in kept_sizes.items()}
            feeds += [Copy(self.buffers[b], kept[b].buffer, size) for b, size in kept_sizes.items()]
            readings = self._run_and_read(recording, fetched, [feeds + each for each in (*later, [])], fault)
            readings = readings or (self._fence() if kept else {})
        calls = 1 + len(later)
        return Pending(
            self, method, registers, recording, frozenset(read), readings, kept if keep else None, calls
        )

    def _faults(self, fault: int | None) -> dict[int, int]:
        """The fault buffer, if there is one, with its size."""
        return {} if fault is None else {fault: self.plan.buffers[fault].size}

    def _clearing(self, fault: int | None) -> list[Copy]:
        return [] if fault is None else [Copy(self._zeros, self.buffers[fault], self.buffers[fault].size)]

    def _fence(self) -> Readings:
        """Something to wait for, or else a loop of calls could queue up tensors until memory ran out."""
        staging = self._staging.take(ALIGNMENT)
        self.gpu.submit([], [Copy(self.buffers[0], staging, ALIGNMENT)])
        return {0: (staging, self.gpu.commands.read(staging, ALIGNMENT))}

    def write_input(self, name: str, position: int, offset: int, values: Array) -> None:
        """Change an input's elements from `offset` on, for later calls that pass `Fed`."""
        port = self.plan.methods[name].inputs[position]
        with self.in_use():
            self.gpu.upload(
                self.buffers[port.buffer], encode(values, port.storage), offset * port.storage.bits // 8
            )

    def _write_inputs(self, method: Method, inputs: Sequence[Array | Fed], registers: Sequence[int]) -> None:
        encoded, copies = [], []
        for port, given in zip(method.inputs, inputs, strict=True):
            if not isinstance(given, Fed):
                encoded.append((port.buffer, encode(given, port.storage)))  # It raises before any write.
            elif given.source and port.buffer in self._read_on_device:
                size = _live_bytes(port, registers)
                copies.append(Copy(given.source.buffer, self.buffers[port.buffer], size))
        for buffer, data in encoded:
            if buffer in self._read_on_device:
                self._staging.write(self.buffers[buffer], data)
        if copies:
            self.gpu.submit([], copies)
        self._write_symbols(method, registers)

    def _write_symbols(self, method: Method, registers: Sequence[int]) -> None:
        if (symbols := registers[: len(method.symbols)]) and symbols != self._symbols_sent:
            self._symbols_sent = ()  # In case of Ctrl-C.
            self.gpu.commands.write(self._symbols, 0, np.array(symbols, np.int32))
            self._symbols_sent = symbols

    def _run_and_read(
        self, recording: Recording, fetched: Mapping[int, int], feeds: list[list[Copy]], fault: int | None
    ) -> Readings:
        """Run once for each list of `feeds`, and read as many bytes of each buffer as `fetched` says."""
        staging: dict[int, Any] = {}
        calls, read = len(feeds), self.gpu.commands.read
        try:
            for buffer in fetched:
                staging[buffer] = self._staging.take(calls * self.buffers[buffer].size)
            copies = [
                [Copy(self.buffers[b], staging[b], size, call * size) for b, size in fetched.items()] + fed
                for call, fed in enumerate(feeds)
            ]
            self._run(recording, copies, fault)
            return {b: (staging[b], read(staging[b], calls * size)) for b, size in fetched.items()}
        except BaseException:
            self._staging.discard(staging.values())
            raise

    def _run(self, recording: Recording, copies: list[list[Copy]], fault: int | None) -> None:
        """The fault flags are cleared after they are copied out, even if Ctrl-C cuts the call short."""
        clear = self._clearing(fault)
        passes: list[Pass] = []
        try:
            for after_call in copies:
                for launches in recording.submissions[:-1]:
                    self.gpu.submit_passes([*passes, (launches, [])])
                    passes = []
                passes.append((recording.submissions[-1], after_call))
            self.gpu.submit_passes([*passes, ([], clear)] if clear else passes)
        except KeyboardInterrupt:
            self.state_is_whole = len(recording.submissions) == 1 or not self._has_state
            self.gpu.submit([], clear)
            raise

    def collect(self, readings: Readings) -> dict[int, bytearray]:
        """Wait for the bytes of each buffer."""
        try:
            data = {b: self.gpu.wait(partial(self._poll, reading)) for b, (_, reading) in readings.items()}
        except KeyboardInterrupt:
            with self.in_use():
                self._staging.discard(staging for staging, _ in readings.values())
            raise
        for staging, _ in readings.values():
            self._staging.give_back(staging)
        return data

    def _poll(self, reading: Reading) -> bytearray | None:
        self._require_open()
        return reading()

    def _require_open(self) -> None:
        if self._owned.closed:
            raise DeviceError("the program is closed; load it again")


def _writes_state(plan: Plan, dispatch: schema.Dispatch) -> bool:
    bindings = zip(dispatch.buffers, plan.shaders[dispatch.shader].writes, strict=True)
    return any(writes and plan.buffers[buffer].role is Role.STATE for buffer, writes in bindings)


def _read(weights: Weights, key: str) -> Sequence[Array]:
    try:
        return weights[key]()
    except RuntimeError as error:  # Torch's kind, which `in_use` would blame on the GPU.
        raise Error(f"a weight could not be read on the host: {error}") from error


def _buffers_in_use(plan: Plan) -> set[int]:
    """An input that only gives a size or a position is not among them, and need not be uploaded."""
    methods = plan.methods.values()
    bound = {buffer for method in methods for dispatch in method.dispatches for buffer in dispatch.buffers}
    return bound | {port.buffer for method in methods for port in method.outputs if isinstance(port, Port)}


def _live_bytes(port: Port, registers: Sequence[int]) -> int:
    count = math.prod(registers[register] for register in port.shape)
    return port.storage.nbytes(count) if count else 0
