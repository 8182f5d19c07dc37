"""Serve TaskManagers: each stream becomes events, and carries its commands back.

Invariant: only a TaskManager's newest stream speaks for it.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator

import grpc

from tailrace_jobmanager.driver import Driver, Link
from tailrace_jobmanager.events import WorkerHeard, WorkerJoined, WorkerLeaving, WorkerLeft
from tailrace_proto.worker_pb2 import WorkerCommand, WorkerMessage
from tailrace_proto.worker_pb2_grpc import WorkersServicer

_log = logging.getLogger("tailrace.jobmanager")


class WorkersService(WorkersServicer):
    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    async def Attach(
        self,
        request_iterator: AsyncIterator[WorkerMessage],
        context: grpc.aio.ServicerContext[WorkerMessage, WorkerCommand],
    ) -> AsyncIterator[WorkerCommand]:
        messages = aiter(request_iterator)
        first = await anext(messages, None)
        if first is None or not first.HasField("register"):
            await context.abort(
                grpc.StatusCode.INVALID_ARGUMENT, "A TaskManager must register first."
            )
        worker, driver = first.register, self._driver
        worker_id = worker.taskmanager_id
        if worker_id in driver.links:
            driver.links[worker_id].put_nowait(None)
            self._detach(worker_id, driver.links[worker_id])
        link = driver.links[worker_id] = Link()
        driver.post(WorkerJoined(worker))
        _log.info("TaskManager %s registered with %d slots.", worker_id, worker.slots)
        listening = asyncio.create_task(self._listen(worker_id, link, messages))
        try:
            while (command := await link.get()) is not None:
                yield command
        finally:
            listening.cancel()
            self._detach(worker_id, link)

    async def _listen(
        self, worker_id: str, link: Link, messages: AsyncIterator[WorkerMessage]
    ) -> None:
        try:
            async for message in messages:
                if self._driver.links.get(worker_id) is not link:
                    continue
                if message.HasField("heartbeat"):
                    self._driver.vitals[worker_id] = (int(time.time() * 1000), message.heartbeat)
                if message.leaving:
                    _log.info("TaskManager %s is leaving.", worker_id)
                    self._driver.post(WorkerLeaving(worker_id))
                else:
                    report = message.report if message.HasField("report") else None
                    self._driver.post(WorkerHeard(worker_id, report))
        finally:
            link.put_nowait(None)
            self._detach(worker_id, link)

    def _detach(self, worker_id: str, link: Link) -> None:
        if self._driver.links.get(worker_id, link) is link:
            self._driver.vitals.pop(worker_id, None)
        if self._driver.links.get(worker_id) is link:
            del self._driver.links[worker_id]
            _log.info("TaskManager %s has left.", worker_id)
            self._driver.post(WorkerLeft(worker_id))
