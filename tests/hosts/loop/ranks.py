"""Run a function on two forked ranks that gloo connects."""

import multiprocessing
import os
import tempfile
import traceback

import torch.distributed as dist

WORLD_SIZE = 2


def on_two_ranks(function, *args):
    """Return each rank's result."""
    context = multiprocessing.get_context("fork")

    def run(rank, file, sender):
        os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "LOCAL_RANK": str(rank), "RANK": str(rank)}
        try:
            dist.init_process_group("gloo", f"file://{file}", rank=rank, world_size=WORLD_SIZE)
            sender.send((None, function(rank, *args)))
        except BaseException:
            sender.send((traceback.format_exc(), None))

    with tempfile.TemporaryDirectory() as folder:
        pipes = [context.Pipe(duplex=False) for _ in range(WORLD_SIZE)]
        processes = [
            context.Process(target=run, args=(rank, f"{folder}/store", sender))
            for rank, (_, sender) in enumerate(pipes)
        ]
        for process, (_, sender) in zip(processes, pipes, strict=True):
            process.start()
            sender.close()
        try:
            results = []
            for receiver, _ in pipes:
                assert receiver.poll(90), "a rank hung"
                failure, result = receiver.recv()
                assert failure is None, failure
                results.append(result)
        finally:
            for process in processes:
                process.kill()
                process.join()
    return results
