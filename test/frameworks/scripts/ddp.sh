#!/bin/bash
set -e
hosts=$(python -c 'import json, os; print(len(json.loads(os.environ["SM_HOSTS"])))')
torchrun --nnodes "$hosts" --nproc-per-node $((TEST_RANKS / hosts)) \
    --node-rank $((${SM_CURRENT_HOST#algo-} - 1)) \
    --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" ddp.py
