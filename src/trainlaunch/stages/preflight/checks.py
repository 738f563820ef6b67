"""The course of the preflight on one rank."""

import torch
import torch.distributed as dist

from trainlaunch.stages.preflight import collectives, devices, efa, pairs, table
from trainlaunch.stages.preflight.store_exchange import StoreExchange
from trainlaunch.stages.preflight.contract import say


def run(board: StoreExchange, backend: str) -> None:
    board.open()
    lanes = devices.join(board, backend)
    hosts = board.hosts
    before = efa.traffic()
    rows = [
        collectives.measure(board, lane, operation)
        for lane in lanes
        for operation in collectives.OPERATIONS
    ]
    warnings = []
    if len(set(hosts)) > 1:
        idle = board.gather(before is not None and efa.traffic() == before)
        warnings += efa.warnings(dict(zip(hosts, idle, strict=True)), lanes[-1].backend)
    if len(set(hosts)) > 2:
        # XLA and Neuron would compile a program for every pair.
        warnings += pairs.find_slow(board, lanes[-1] if backend == "nccl" else lanes[0])
    if board.order.compile:
        rows.append(collectives.check_compiled(board, lanes[-1]))
    if board.rank == 0:
        shape = f"{board.world} rank(s) on {len(set(hosts))} host(s)"
        say(f"The preflight passed: {shape}.\n{table.render(rows, board.world)}")
        for warning in warnings:
            say(f"warning: {warning}")
    board.begin("the last barrier")
    # Not through the store, which may end with rank 0 while others still read it.
    dist.all_reduce(torch.zeros(1), group=lanes[0].group)
    dist.destroy_process_group()
