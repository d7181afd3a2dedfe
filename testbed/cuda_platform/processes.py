"""Fork the ranks of each run that a `Machine` asks for."""

import multiprocessing
import os
import pickle
import tempfile
import traceback
from multiprocessing.connection import wait

from testbed.cuda_platform import network
from testbed.gpu.torch_cuda import contexts, current

_FORK = multiprocessing.get_context("fork")


class Place:
    """Where this process stands in its run. The ranks share `folder`."""

    rank: int
    ranks: int
    folder: str


def answer_requests(connection):
    while True:
        try:
            call, ranks = connection.recv()
        except EOFError:
            return
        with tempfile.TemporaryDirectory() as Place.folder:
            connection.send(_outcomes(call, ranks, connection))


def _outcomes(call, ranks, connection):
    """Each rank's failure, result and attempts on the network. The first failure ends the run."""
    waiting, processes, outcomes = {}, [], {}
    for rank in range(ranks):
        Place.rank, Place.ranks = rank, ranks
        receiver, sender = _FORK.Pipe(duplex=False)
        with sender:
            processes.append(_FORK.Process(target=_run_rank, args=(call, sender)))
            processes[-1].start()
        waiting[receiver] = rank
    while waiting and not any(failure for failure, *_ in outcomes.values()):
        ready = wait([*waiting, connection])[0]
        if ready is connection:  # the tests have ended
            break
        rank = waiting.pop(ready)
        try:
            outcomes[rank] = ready.recv()
        except EOFError:
            processes[rank].join()
            outcomes[rank] = f"it died with status {processes[rank].exitcode}", None, []
    for process in processes:
        process.kill()
        process.join()
    return outcomes


def _run_rank(call, sender):
    os.environ["VLLM_CACHE_ROOT"] = Place.folder  # or a run would start from the load history of the one before
    try:
        function, args = pickle.loads(call)
        result = function(*args)
        assert contexts <= {current.device}, f"a thread opened a context on another rank's GPU: {contexts}"
        sender.send((None, pickle.dumps(result), network.attempts))
    except BaseException:
        sender.send((traceback.format_exc(), None, network.attempts))
    multiprocessing.parent_process().join()  # peers may still be reading this rank's memory
