import torch

from meshwright.training.optimizer_hook import before_each_step


class Owner:
    def __init__(self, action):
        self._action = action
        before_each_step(self, self.look)

    def look(self, optimizer, afterwards):
        self._action()


def test_an_owner_may_be_collected_during_a_step():
    seen, doomed = [], []
    owners = [Owner(doomed.clear)]
    doomed.append(Owner(lambda: seen.append("doomed")))
    owners.append(Owner(lambda: seen.append("last")))
    torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()
    assert seen == ["last"]
