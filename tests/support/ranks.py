"""This process and a few more, joined by gloo, which all run whichever function a test hands them."""

import datetime
import multiprocessing
import os
import traceback

import pytest
import torch
import torch.distributed as dist

TIMEOUT = 120


def _join(rank, size, rendezvous):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    timeout = datetime.timedelta(seconds=TIMEOUT)
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=size, timeout=timeout)


def _attempt(function, arguments):
    torch.manual_seed(0)
    try:
        function(**arguments)
    except (Exception, pytest.fail.Exception):
        return f"rank {dist.get_rank()}: {traceback.format_exc()}"
    return None


def _serve(rank, size, rendezvous, connection):
    torch.set_num_threads(1)
    _join(rank, size, rendezvous)
    while True:
        connection.send(_attempt(*connection.recv()))


class Ranks:
    def __init__(self, size, folder):
        context, rendezvous = multiprocessing.get_context("spawn"), (folder / "store").as_uri()
        self.connections, self.processes = [], []
        for rank in range(1, size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, size, rendezvous, theirs), daemon=True)
            process.start()
            theirs.close()
            self.connections.append(ours)
            self.processes.append(process)
        _join(0, size, rendezvous)

    def run(self, function, **arguments):
        """Run a module-level function on every rank, seeded alike, and fail with whatever any of them raises."""
        for connection in self.connections:
            connection.send((function, arguments))
        failures = [_attempt(function, arguments)]
        failures += [each.recv() if each.poll(TIMEOUT) else "a rank does not answer" for each in self.connections]
        assert not any(failures), "\n".join(filter(None, failures))

    def close(self):
        dist.destroy_process_group()
        for process in self.processes:
            process.kill()
            process.join()
