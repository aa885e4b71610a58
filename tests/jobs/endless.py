"""A user's script, which trains until something stops it. Rank 1 raises once the file `fail` exists."""

import itertools
import os
import time

import torch

import meshwright as mw


def losses(wrap):
    torch.manual_seed(0)
    x = torch.randn(6, 4)
    model = wrap(torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 4)), (x,))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    while True:
        (loss := (model(x) - x).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


if __name__ == "__main__":
    if "OWN_GROUP" in os.environ:
        torch.distributed.init_process_group("gloo")
    steps = losses(lambda model, batch: mw.parallelize(model, batch, mesh=mw.Mesh(fsdp=2), search=False))
    os.write(1, f"{' '.join(map(str, itertools.islice(steps, 3)))}\n".encode())
    for _ in steps:
        if os.environ["RANK"] == "1" and os.path.exists("fail"):
            raise ValueError("The first cause.")
        time.sleep(0.2)
