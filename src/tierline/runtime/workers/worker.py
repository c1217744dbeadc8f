"""A worker's process, of which each rank has one: it does what each driver in turn says."""

import logging
import os
import socket
import sys
import threading
import time

import numpy as np

from tierline import machine
from tierline.cluster.signals import Signals
from tierline.cluster.transport.link import Link
from tierline.cluster.transport.mesh import Mesh
from tierline.cluster.transport.mpi_library import start_mpi
from tierline.cluster.transport.station import Station
from tierline.config.resolve import Configuration
from tierline.config.settings import Settings
from tierline.errors import InputError
from tierline.runtime.cache_folder import absolute
from tierline.runtime.model import Model
from tierline.runtime.remote_tier import open_remote_store
from tierline.runtime.workers import messages
from tierline.runtime.workers.agreement import tensor_digests
from tierline.runtime.workers.messages import Command, Reply
from tierline.runtime.workers.runner import ModelRunner
from tierline.storage.folder import SCRATCH_PREFIX
from tierline.storage.maintenance import clear_abandoned_scratch

_STATUS_SECONDS = 0.2


class _Session(logging.Handler):
    """One driver's use of this worker. Warnings go to that driver."""

    def __init__(self, station: Station) -> None:
        super().__init__(logging.WARNING)
        self._station = station
        self._runner: ModelRunner | None = None
        self._disk_path: str | None = None
        self._reported, self._reported_at = messages.Status(), 0.0
        self._reporting = threading.Lock()  # so that an older status never follows a newer

    def serve(self, first: bytes) -> None:
        message: bytes | None = first
        while message is not None:
            try:
                self._execute(messages.decode_command(message))
            except InputError as error:
                self._reply(messages.Refusal(str(error)))
            message = self._station.receive()
        self._release(hurry=True)

    def emit(self, record: logging.LogRecord) -> None:
        self._reply(messages.Notice(record.levelno, record.getMessage()))

    def report_changes(self) -> None:
        now, runner = time.monotonic(), self._runner
        due = now > self._reported_at + _STATUS_SECONDS
        if runner and due and (status := runner.status()) != self._reported:
            self._reported, self._reported_at = status, now
            self._report(runner)

    def _reply(self, reply: Reply) -> None:
        self._station.reply(messages.encode(reply))

    def _report(self, runner: ModelRunner) -> None:
        with self._reporting:
            self._reply(runner.status(*runner.peaks()))

    def _report_done(self, runner: ModelRunner) -> None:
        self._report(runner)
        self._reply(messages.Done())

    def _execute(self, command: Command) -> None:
        if isinstance(command, messages.Open):
            self._runner = self._open(command)
            self._reply(self._runner.survey())
            return
        runner, rank = self._runner, self._station.mesh.rank
        assert runner is not None
        match command:
            case messages.Step():
                self._step(runner, command)
            case messages.Move():
                runner.move(
                    command.unpacked(), lambda *loaded: self._reply(messages.Arrived(*loaded))
                )
            case messages.Compare():
                self._reply(tensor_digests(runner.weights, *command.parts[rank]))
            case messages.Prepare():
                self._reply(messages.Prepared(runner.prepare(command.placements[rank])))
            case messages.WarmUp():
                self._reply(messages.Warmed(runner.backend.warm_up()))
            case messages.Begin():
                runner.begin(command)
                self._report_done(runner)
            case messages.Profile():
                self._reply(messages.Costs(runner.backend.take_profile()))
            case messages.Close():
                self._release(command.hurry)
                self._report_done(runner)

    def _open(self, command: messages.Open) -> ModelRunner:
        config = Configuration(Settings.model_validate(command.settings), command.origins)
        self._disk_path = config.settings.kv_cache_config.disk_cache_path
        weights = Model(config.settings).open_weights(config.settings)
        return ModelRunner(
            config, weights, command.layout, self._station.mesh, open_remote_store(config)
        )

    def _step(self, runner: ModelRunner, step: messages.Step) -> None:
        logits = None
        if step.return_logits and runner.samples:
            logits = np.empty((len(step.draws), runner.weights.program.spec.vocab_size), np.float32)
        outcomes = runner.run(step.plan, step.draws, None if logits is None else logits.reshape(-1))
        if runner.samples:
            drawn = [(index, outcome) for index, outcome in enumerate(outcomes) if outcome]
            rows = b"" if logits is None else logits[[index for index, _ in drawn]].tobytes()
            self._reply(messages.Drawn(drawn, rows))

    def _release(self, hurry: bool) -> None:
        runner, self._runner = self._runner, None
        path, self._disk_path = self._disk_path, None
        if runner:
            runner.close(hurry)
        # The driver can remove a scratch tier on its own host only.
        if path and absolute(path).name.startswith(SCRATCH_PREFIX):
            clear_abandoned_scratch(absolute(path).parent)


def _serve(station: Station) -> None:
    logger, cpus = logging.getLogger("tierline"), machine.allowed_cpus()
    while not station.finished:
        if (first := station.receive()) is not None:
            session = _Session(station)
            logger.addHandler(session)
            station.on_tick = session.report_changes
            session.serve(first)
            logger.removeHandler(session)
            machine.bind(cpus)
        if not station.finished:
            station.end_session()
    station.leave()


def main(descriptor: int) -> None:
    supervisor, signals = Link(socket.socket(fileno=descriptor)), Signals()
    try:
        mpi = start_mpi(lambda advice: supervisor.tell(advice=advice))
        station = Station(Mesh(mpi), supervisor, signals)
    except InputError as error:
        supervisor.tell(fault=str(error))
        os._exit(1)  # an orderly exit would wait for the other ranks
    try:
        _serve(station)
    except BaseException as error:
        station.fail_in_turn(error)


if __name__ == "__main__":
    main(int(sys.argv[1]))
