"""Runs torchrun once for each named job on standard input. Ranks are forked, so a restart imports nothing."""

import json
import os
import sys
import time
from pathlib import Path

import torch._dynamo
import torch.distributed.checkpoint
import torch.distributed.run

import meshwright as mw
import meshwright.cli.training_recipe
from meshwright.cli import hub, launch
from meshwright.cli.models import find_model

hub.byte_tokenizer()
# Whatever a first capture imports and works out, the ranks inherit too.
ids = torch.zeros(4, 16, dtype=torch.long)
# On a CUDA build a backward starts threads, which no fork survives.
model = find_model("model").outline()[0].requires_grad_(not torch.backends.cuda.is_built())
mw.plan(model, {"input_ids": ids, "labels": ids}, search=False)
for name, (variables, restarts, args) in json.load(sys.stdin).items():
    os.environ.update(variables)
    with open(f"{name}.log", "w") as log, launch._store() as port:
        os.dup2(log.fileno(), sys.stderr.fileno())
        place = ["--master-addr=127.0.0.1", f"--master-port={port}", "--nproc-per-node=2"]
        script = ["--start-method=fork", "--run-path", str(Path(__file__).with_name("unlucky_train.py"))]
        try:
            torch.distributed.run.main([*place, f"--max-restarts={restarts}", *script, *args])
        except Exception as error:
            print(error, file=sys.stderr)
        Path(f"{name}.end").write_text(str(time.time()))
