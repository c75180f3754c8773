"""Models and tasks with phases, optimizers that need a closure, and callbacks that draw."""

import os
import signal

import torch
from torch import nn
from torch.nn import functional as F

import anyrank


class Points(torch.utils.data.TensorDataset):
    def __init__(self, size=41, seed=0):
        super().__init__(torch.randn(size, 3, generator=torch.Generator().manual_seed(seed)) + 1)


class Pair(nn.Module):
    """`norm` is batch, spectral or None."""

    def __init__(self, norm=None):
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
        first, second = nn.Linear(3, 8), nn.Linear(8, 6)
        if norm == "spectral":  # In both of torch's ways.
            first = nn.utils.spectral_norm(first)
            second = nn.utils.parametrizations.spectral_norm(second)
        middle = nn.BatchNorm1d(8) if norm == "batch" else nn.Identity()
        self.critic = nn.Sequential(first, middle, nn.Tanh(), second, nn.Tanh(), nn.Linear(6, 1))
        self.critic_spare = nn.Parameter(torch.ones(2))


class Penalised(anyrank.Task):
    """StyleGAN's lazy penalty is a phase of its own. Each phase spoils its batch."""

    def step(self, model, batch, phase):
        real = batch[0].mul_(0.5)
        if phase == "penalty":
            scores = model.critic(real.requires_grad_())
            (slope,) = torch.autograd.grad(scores.square().sum(), real, create_graph=True)
            return slope.square().sum(1).mean()
        fake = model.generator(torch.randn(len(real), 4, device=real.device))
        if phase == "generator":
            return F.softplus(-model.critic(fake)).mean()
        on_real = model.critic(real).flatten()
        loss = F.softplus(-on_real) + F.softplus(model.critic(fake)).flatten()
        return {"loss": loss, "acc": on_real > 0}


class Relativistic(anyrank.Task):
    """Each score is compared with the mean of the other kind's, over the whole batch."""

    trained = ("offset",)

    def __init__(self):
        self.offset = nn.Parameter(torch.full((1,), 0.1))

    def step(self, model, batch, phase):
        fake = model.generator(torch.randn(len(batch[0]), 4, device=batch[0].device))
        return {"real": model.critic(batch[0]) + self.offset, "fake": model.critic(fake)}

    def combine(self, outputs, phase):
        real, fake = outputs["real"], outputs["fake"]
        real, fake = (fake, real) if phase == "generator" else (real, fake)
        return (F.softplus(fake.mean() - real) + F.softplus(fake - real.mean())).mean()


class SumsInOnePhase(Penalised):
    def step(self, model, batch, phase):
        size, result = len(batch[0]), super().step(model, batch, phase)
        return result * size if phase == "generator" else result


class Overflows(Penalised):
    def step(self, model, batch, phase):
        result = super().step(model, batch, phase)
        return result * 1e4 if phase == "generator" else result


class SetsFlags(Penalised):
    """As many GANs' loops do."""

    def step(self, model, batch, phase):
        model.generator.requires_grad_(True)
        model.critic.requires_grad_(phase != "generator")
        return super().step(model, batch, phase)


class SeesFlags(Penalised):
    def step(self, model, batch, phase):
        result = super().step(model, batch, phase)
        counted = {"required": sum(p.numel() for p in model.parameters() if p.requires_grad)}
        return (result if type(result) is dict else {"loss": result}) | counted


class Talkative(torch.optim.SGD):
    """Its step is collective, as Muon's often is."""

    def step(self, closure=None):
        torch.distributed.barrier()
        super().step()


class SAM(torch.optim.Optimizer):
    """As it is usually written: the closure looks optional, and the first gradient is not its."""

    def __init__(self, params, lr, rho=0.05):
        super().__init__(params, {"lr": lr, "rho": rho})
        self.base = torch.optim.SGD(self.param_groups, lr=lr, momentum=0.9)
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def step(self, closure=None):
        assert closure is not None
        used = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        scale = self.defaults["rho"] / torch.stack([p.grad.norm() for p in used]).norm()
        before = [p.clone() for p in used]
        for p in used:
            p.data.add_(p.grad * scale)
        self.zero_grad()
        torch.enable_grad()(closure)()
        for p, values in zip(used, before, strict=True):
            p.copy_(values)
        self.base.step()


class Twice(torch.optim.SGD):
    """It asks twice at the same weights, and must get the same."""

    def step(self, closure):
        first = closure()
        gradients = [p.grad for p in self.param_groups[0]["params"]]
        assert closure() == first
        for p, gradient in zip(self.param_groups[0]["params"], gradients, strict=True):
            assert p.grad is not gradient and torch.equal(p.grad, gradient)
        super().step()


def classifier(norm=False, dropout=0.0):
    """In float64, since LBFGS divides by differences of gradients, and magnifies their rounding."""
    middle = nn.BatchNorm1d(8) if norm else nn.Dropout(dropout)
    return nn.Sequential(nn.Linear(3, 8, bias=False), middle, nn.Tanh(), nn.Linear(8, 3)).double()


class Labelled(torch.utils.data.TensorDataset):
    def __init__(self, size=41, seed=0):
        generator = torch.Generator().manual_seed(seed)
        inputs = torch.randn(size, 3, generator=generator)
        super().__init__(
            inputs.double(), (inputs + torch.randn(size, 3, generator=generator)).argmax(1)
        )


class Kill(anyrank.Callback):
    def after_step(self, run):
        if str(run.step) == os.environ.get("KILL_AT"):
            os.kill(os.getpid(), signal.SIGKILL)


class Draws(anyrank.Callback):
    """A picture as bright as the step, and the average's difference from the weights."""

    def after_step(self, run):
        run.log_image("val/level", torch.full((3, 4, 5), run.step / 255))

    def on_end(self, run):
        sizes = {f"size_of_{name}": len(dataset) for name, dataset in run.data.items()}
        if run.config["trainer"]["ema"]:
            average, weights = run.weights("ema"), run.weights()
            if run.rank == 0:
                torch.save([average, weights], run.folder / "seen.pt")
        run.log(sizes)


def decay(step, total, base):
    return base**step
