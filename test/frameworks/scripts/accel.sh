#!/bin/bash
set -e
hosts=$(python -c 'import json, os; print(len(json.loads(os.environ["SM_HOSTS"])))')
# --multi_gpu is what makes it start ranks with torchrun. The script then asks for the CPU.
accelerate launch --multi_gpu --num_machines "$hosts" --num_processes "$TEST_RANKS" \
    --machine_rank $((${SM_CURRENT_HOST#algo-} - 1)) \
    --main_process_ip "$MASTER_ADDR" --main_process_port "$MASTER_PORT" accel.py
