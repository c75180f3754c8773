"""Users' optimizers, by how much of the model one element's update depends on."""

import torch
from timm.optim import Adan, Lamb, Lion

__all__ = ["Adan", "Lamb", "Lion"]


def model():
    return torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3))


class Descent(torch.optim.Optimizer):
    """Steps along what `direction` makes of each gradient."""

    def __init__(self, params, lr, **options):
        super().__init__(params, {"lr": lr, "taken": 0, **options})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["taken"] += 1
            self.prepare(group, [parameter.grad for parameter in group["params"]])
            for parameter in group["params"]:
                parameter.sub_(self.direction(group, parameter), alpha=group["lr"])

    def prepare(self, group, gradients):
        pass


class AdaGradNorm(Descent):
    """One step size from all gradients, as a plain number. DoG and Prodigy have this form."""

    def prepare(self, group, gradients):
        group["sum"] = group.get("sum", 0) + sum(float(g.square().sum()) for g in gradients)

    def direction(self, group, parameter):
        return parameter.grad / group["sum"] ** 0.5


class Clipping(Descent):
    """Only a large norm of all gradients has an effect. It has state before its first step."""

    def __init__(self, params, lr):
        super().__init__(params, lr)
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["velocity"] = torch.zeros_like(parameter)

    def prepare(self, group, gradients):
        group["norm"] = torch.stack([g.norm() for g in gradients]).norm().item()

    def direction(self, group, parameter):
        velocity = self.state[parameter]["velocity"].mul_(0.9)
        return velocity.add_(parameter.grad, alpha=min(1, 100 / group["norm"]))


class LateLars(Descent):
    def direction(self, group, parameter):
        if group["taken"] <= group.get("warmup", 5):
            return parameter.grad
        return parameter.grad * parameter.norm().item() / (float(parameter.grad.norm()) + 0.1)


class Noting(Descent):
    """Takes norms, but only to note them."""

    def direction(self, group, parameter):
        group["norm"] = parameter.grad.norm().item()
        return parameter.grad
