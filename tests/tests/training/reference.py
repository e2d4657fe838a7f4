"""Writes PyTorch's results for the tests beside this file into the folder that is given."""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

FOLDER = Path(sys.argv[1])
torch.set_num_threads(1)


def write(name, tensors):
    copies = {key: value.detach().contiguous().clone() for key, value in tensors.items()}
    save_file(copies, FOLDER / f"{name}.safetensors")


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3, stride=2, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(4)
        self.grouped = nn.Conv2d(4, 6, (3, 2), padding=2, dilation=2, groups=2)
        self.head = nn.Linear(2, 5)

    def forward(self, x):
        x = nn.MaxPool2d(3, stride=2, padding=1)(self.norm(self.stem(x)).relu())
        return self.head(nn.AdaptiveAvgPool2d((3, 2))(self.grouped(x)))


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(11, 8)
        self.hidden = nn.Linear(8, 8)
        self.norm = nn.LayerNorm(8)

    def forward(self, x):
        x = self.norm(self.hidden(self.tokens(x)).tanh())
        return nn.functional.linear(x, self.tokens.weight)


def seeded(model):
    torch.manual_seed(7)
    return model()


def layers():
    vision = seeded(Vision)
    write("vision", vision.state_dict())
    first, second = torch.randn(2, 3, 17, 20), torch.randn(3, 3, 12, 9)
    outputs = vision(first), vision(second)
    (outputs[0].square().mean() + outputs[1].square().mean()).backward()
    gradients = {f"grad.{name}": value.grad for name, value in vision.named_parameters()}
    evaluated = vision.eval()(first)
    inputs = {"first": first, "second": second, "trained": outputs[1], "evaluated": evaluated}
    write("vision-run", inputs | gradients | vision.state_dict())

    text = seeded(Text)
    write("text", text.state_dict())
    tokens = torch.randint(11, (4, 7))
    write("text-run", {"inputs": tokens[:, :-1], "targets": tokens[:, 1:]})
    return tokens


def hundred_steps(tokens):
    optimizers = {
        "sgd": (torch.optim.SGD, {}),
        "momentum": (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.1, "weight_decay": 0.01}),
        "nesterov": (torch.optim.SGD, {"momentum": 0.8, "nesterov": True}),
        "adam": (torch.optim.Adam, {"betas": (0.8, 0.99), "eps": 1e-6, "weight_decay": 0.01}),
        "adamw": (torch.optim.AdamW, {}),
    }
    for name, (kind, settings) in optimizers.items():
        for dtype, suffix in (torch.float32, "f32"), (torch.float64, "f64"):
            text = seeded(Text).to(dtype)
            groups = [
                {"params": [text.tokens.weight, text.hidden.weight]},
                {"params": [text.hidden.bias], "weight_decay": 0.0},
                {"params": [text.norm.weight], "lr": 0.005},
                {"params": [text.norm.bias], "lr": 0.005, "weight_decay": 0.0},
            ]
            optimizer = kind(groups, lr=0.01, **settings)
            schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [50], gamma=0.25)
            for step in range(100):
                text.hidden.requires_grad_(step >= 20)
                optimizer.zero_grad()
                logits = text(tokens[:, :-1]).flatten(0, 1)
                nn.functional.cross_entropy(logits, tokens[:, 1:].flatten()).backward()
                optimizer.step()
                schedule.step()
            write(f"{name}-{suffix}", text.state_dict())


def ramp(*sizes):
    return torch.arange(torch.Size(sizes).numel()).mul(0.37).sin().reshape(sizes)


def layouts():
    for name, kind, settings in [
        ("sgd", torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
        ("adamw", torch.optim.AdamW, {"weight_decay": 0.1}),
    ]:
        shared = ramp(6, 7)
        tensors = [
            ramp(5, 40).t(),
            ramp(9, 8)[:, ::3],
            ramp(2, 3, 4, 5).permute(0, 3, 1, 2),
            ramp(0, 3),
            ramp(),
            shared,
            shared.t(),
            ramp(400, 400),
            ramp(70).double(),
            ramp(70).bfloat16(),
            ramp(70).half(),
        ]
        parameters = [nn.Parameter(tensor) for tensor in tensors]
        optimizer = kind(parameters, lr=0.1, **settings)
        for step in range(3):
            for parameter in parameters:
                parameter.grad = (ramp(*parameter.shape) + step + 2).to(parameter.dtype)
            optimizer.step()
        write(f"layouts-{name}", {str(index): value for index, value in enumerate(parameters)})

    table = nn.Parameter(ramp(6, 4))
    optimizer = torch.optim.SGD([table], lr=0.1, momentum=0.9)
    for rows in [1, 1, 4], [0, 4]:
        optimizer.zero_grad()
        nn.functional.embedding(torch.tensor(rows), table, sparse=True).square().sum().backward()
        optimizer.step()
    write("sparse", {"table": table})


def norm_and_bias():
    x, weight, bias = ramp(2, 2, 3, 4), nn.Parameter(ramp(4) + 1), nn.Parameter(ramp(2, 3, 3))
    normed = nn.functional.rms_norm(x, [4], weight, 0.5)
    output = nn.functional.scaled_dot_product_attention(normed, x, x, bias)
    output.square().sum().backward()
    halves = nn.RMSNorm(4, 1e-6).half()(x.half() * 1000)
    results = {"output": output, "halves": halves, "grad.0": weight.grad, "grad.1": bias.grad}
    write("norm-and-bias", {"x": x, "weight": weight, "bias": bias} | results)


def scaler():
    linear, rows = nn.Linear(4, 4), ramp(10, 4)
    write("scaler-start", linear.state_dict() | {"x": rows})
    optimizer = torch.optim.SGD(linear.parameters(), lr=1e7)
    scaler, scales = torch.amp.GradScaler("cpu", init_scale=2.0**30, growth_interval=3), []
    for step in range(12):
        x = rows.clone()
        if step in (3, 4):
            x[-1] = 2e3
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            y = linear(x)
        scaler.scale(y.float().square().mean() * 1e-8).backward()
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    write("scaler-end", linear.state_dict() | {"scales": torch.tensor(scales).double()})


def schedules():
    def rates(make):
        optimizer = torch.optim.SGD([nn.Parameter(ramp(1))], lr=0.3)
        scheduler, found = make(optimizer), []
        for _ in range(20):
            found += scheduler.get_last_lr()
            optimizer.step()
            scheduler.step()
        return torch.tensor(found, dtype=torch.float64)

    kinds = torch.optim.lr_scheduler
    makers = {
        "constant": lambda o: kinds.ConstantLR(o, 1.0),
        "linear": lambda o: kinds.LinearLR(o, 1.0, 0.1, 12),
        "cosine": lambda o: kinds.CosineAnnealingLR(o, 19, 0.01),
        "step": lambda o: kinds.StepLR(o, 6, 0.5),
        "warm-up": lambda o: kinds.SequentialLR(
            o, [kinds.LinearLR(o, 0.1, 1.0, 5), kinds.CosineAnnealingLR(o, 14)], [5]
        ),
        "from-zero": lambda o: kinds.SequentialLR(
            o, [kinds.LambdaLR(o, lambda step: step / 4), kinds.LinearLR(o, 1.0, 0.0, 10)], [4]
        ),
    }
    write("schedules", {name: rates(make) for name, make in makers.items()})


hundred_steps(layers())
scaler()
schedules()
layouts()
norm_and_bias()
