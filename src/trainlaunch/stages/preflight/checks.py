"""The course of the preflight on one rank."""

import torch
import torch.distributed as dist

from trainlaunch.stages.preflight import collectives, devices, efa, pairs, table
from trainlaunch.stages.preflight.contract import Remark, say
from trainlaunch.stages.preflight.store_exchange import StoreExchange


def run(exchange: StoreExchange, backend: str) -> None:
    exchange.open()
    device_groups = devices.join(exchange, backend)
    hosts = exchange.hosts
    before = efa.traffic()
    rows = [
        collectives.measure(exchange, device_group, operation)
        for device_group in device_groups
        for operation in collectives.OPERATIONS
    ]
    warnings = []
    if len(set(hosts)) > 1:
        idle = exchange.gather(before is not None and efa.traffic() == before)
        warnings += efa.warnings(dict(zip(hosts, idle, strict=True)), device_groups[-1].backend)
    if len(set(hosts)) > 2:
        # XLA and Neuron would compile a program for every pair.
        warnings += pairs.find_slow(
            exchange, device_groups[-1] if backend == "nccl" else device_groups[0]
        )
    if exchange.config.compile:
        rows.append(collectives.check_compiled(exchange, device_groups[-1]))
    if exchange.rank == 0:
        shape = f"{exchange.world} rank(s) on {len(set(hosts))} host(s)"
        say(Remark(f"The preflight passed: {shape}.\n{table.render(rows, exchange.world)}"))
        for warning in warnings:
            say(Remark(warning, is_warning=True))
    exchange.begin("the last barrier")
    # Not through the store, which may end with rank 0 while others still read it.
    dist.all_reduce(torch.zeros(1), group=device_groups[0].group)
    dist.destroy_process_group()
