"""Processes that run the same code in step, and sum arrays through shared memory.

Threads cannot overlap NumPy calls of a few microseconds, and a ``joblib.Parallel`` call takes
longer than a tree. So each *follower* is one long joblib task, with a private socket to the calling
process, the *leader*. A closed socket tells either that the other has ended.
"""

import pickle
import selectors
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.shared_memory import SharedMemory
from typing import Any, Self

import numpy as np
from joblib import Parallel, delayed, wrap_non_picklable_objects

from sgbt._utils.arrays import Array, split_into_chunks
from sgbt._utils.parallel import retain_freed_memory

# Waking a blocked process takes longer than most waits, so it first polls for this many seconds.
_POLLING_TIME = 0.001
# Each process writes to two buffers in turn, so that the others can still read the last one.
_BUFFER_BYTES = 2**19
_SIGNAL, _ERROR = b".", b"!"


class ProcessEndedError(RuntimeError):
    def __init__(self) -> None:
        super().__init__(
            "A worker process of the fit ended unexpectedly. The operating system may have killed "
            "it for lack of memory. With n_jobs=1, the fit uses no other process."
        )


class _Channel:
    """One end of a socket pair. It carries one-byte signals and, rarely, a pickled object."""

    def __init__(self, endpoint: socket.socket, resources: ExitStack) -> None:
        self._socket = resources.enter_context(endpoint)
        self._selector = resources.enter_context(selectors.DefaultSelector())
        self._selector.register(endpoint, selectors.EVENT_READ)

    def is_readable(self) -> bool:
        return bool(self._selector.select(0))

    def send_signal(self, signal: bytes = _SIGNAL) -> None:
        # If the other process has ended, the next wait reports why.
        with suppress(OSError):
            self._socket.send(signal)

    def wait_for_signal(self) -> None:
        deadline = time.perf_counter() + _POLLING_TIME
        while not self._selector.select(0) and time.perf_counter() < deadline:
            pass
        try:
            signal = self._socket.recv(1)
        except OSError:
            signal = b""
        if signal != _SIGNAL:
            raise self.receive_object() if signal == _ERROR else ProcessEndedError()

    def send_object(self, value: Any) -> None:
        with suppress(OSError), self._socket.makefile("wb") as file:
            pickle.dump(wrap_non_picklable_objects(value, keep_wrapper=False), file)

    def receive_object(self) -> Any:
        try:
            with self._socket.makefile("rb") as file:
                return pickle.load(file)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise ProcessEndedError from error


class ProcessGroup:
    """The process ``rank`` of ``size``. By default it is alone."""

    def __init__(
        self, rank: int = 0, size: int = 1, channels: Sequence[_Channel] = (), memory: Any = None
    ) -> None:
        self._rank, self._size, self._channels, self._memory = rank, size, channels, memory
        self._n_rounds = 0

    def sum_array(self, values: Array) -> Array:
        """Return the sum of all processes' ``values``, which it may overwrite.

        The order of the terms differs between processes, so the sum must be exact.
        """
        if self._size == 1:
            return values
        total = values.ravel()
        for chunk in split_into_chunks(len(total), _BUFFER_BYTES // total.itemsize):
            part, self._n_rounds = total[chunk], self._n_rounds + 1
            buffers: Array = np.ndarray(
                (self._size, len(part)),
                part.dtype,
                self._memory.buf,
                offset=self._n_rounds % 2 * _BUFFER_BYTES,
                strides=(2 * _BUFFER_BYTES, part.itemsize),
            )
            try:
                buffers[self._rank] = part
                self._synchronize()
                for rank in range(self._size):
                    if rank != self._rank:
                        part += buffers[rank]
            finally:
                # A traceback would keep this view of memory that is about to be unmapped.
                del buffers
        return total.reshape(values.shape)

    def _synchronize(self) -> None:
        """Return once every process has called this. The last channel need not wait for itself."""
        *others, last = self._channels
        for channel in others:
            channel.wait_for_signal()
        last.send_signal()
        last.wait_for_signal()
        for channel in others:
            channel.send_signal()


def _run_follower(function: Callable[..., None], endpoint: socket.socket) -> None:
    retain_freed_memory()
    with ExitStack() as resources, suppress(ProcessEndedError):
        channel = _Channel(endpoint, resources)
        channel.send_signal()
        try:
            rank, size, name, arguments = channel.receive_object()
            resources.callback((memory := SharedMemory(name, track=False)).close)
            channel.send_signal()
            function(ProcessGroup(rank, size, [channel], memory), *arguments)
        except Exception as error:
            channel.send_signal(_ERROR)
            channel.send_object(error)


def _run_followers(function: Callable[..., None], endpoints: Sequence[socket.socket]) -> None:
    # The leader finds a dead follower by its closed socket. With n_jobs=1 the task would run here.
    with suppress(Exception):
        parallel = Parallel(len(endpoints) + 1, backend="loky", batch_size=1)
        parallel(delayed(_run_follower)(function, endpoint) for endpoint in endpoints)
    for endpoint in endpoints:
        endpoint.close()


class GroupLauncher:
    """A context manager that starts ``size - 1`` followers, and never waits for them to start.

    Each will call ``function(group, *arguments)``.
    """

    def __init__(self, function: Callable[..., None], size: int) -> None:
        self._function, self.size, self._resources = function, size, ExitStack()

    def __enter__(self) -> Self:
        pairs = [socket.socketpair() for _ in range(self.size - 1)]
        self._channels = [_Channel(local, self._resources) for local, _ in pairs]
        self._remote_ends = [remote for _, remote in pairs]
        if pairs:
            arguments = self._function, self._remote_ends
            threading.Thread(target=_run_followers, args=arguments, daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    def is_ready(self) -> bool:
        """Return whether there are followers that all wait for `create_group`."""
        return bool(self._remote_ends) and all(map(_Channel.is_readable, self._channels))

    def create_group(self, arguments: Sequence[tuple[Any, ...]]) -> ProcessGroup:
        """Send each follower its ``arguments``, and return the leader's group."""
        for endpoint in self._remote_ends:
            endpoint.close()
        self._remote_ends = []
        memory = SharedMemory(create=True, size=2 * self.size * _BUFFER_BYTES)
        self._resources.callback(memory.close)
        try:
            for rank, channel in enumerate(self._channels, start=1):
                channel.wait_for_signal()
                channel.send_object((rank, self.size, memory.name, arguments[rank - 1]))
            for channel in self._channels:
                channel.wait_for_signal()
        finally:
            # Without a name, the segment ends with the last process that maps it.
            memory.unlink()
        return ProcessGroup(0, self.size, self._channels, memory)
