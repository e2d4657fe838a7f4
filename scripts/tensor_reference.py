"""Writes what PyTorch computes for the cases in tests/tests/tensor.

Run it with the Python that `scripts/configure --python` prints. Each line of the output is
`case | dtype | sizes | elements`, or `case | refused` where PyTorch raises an error.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

OUTPUT = Path(__file__).parent.parent / "tests/tests/tensor/expected.txt"

DTYPES = {
    "bool": torch.bool,
    "u8": torch.uint8,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
}
NAMES = {dtype: name for name, dtype in DTYPES.items()}

Case = tuple[str, Callable[[], Tensor]]
Op = Callable[..., Any]


def sample(sizes: list[int], dtype: str = "f32", salt: int = 0) -> Tensor:
    """The same elements as `sample` in the tests: exact in every dtype, and of both signs."""
    steps = (torch.arange(math.prod(sizes)) * 7 + salt) % 11
    if dtype == "bool":
        values = steps % 2
    elif dtype == "u8":
        values = steps
    else:
        values = (steps - 4) * (0.75 if DTYPES[dtype].is_floating_point else 1)
    return values.to(DTYPES[dtype]).reshape(sizes)


def compare(a: Tensor, b: Tensor | float) -> Tensor:
    return torch.stack([a == b, a != b, a < b, a <= b, a > b, a >= b])


ARITHMETIC: dict[str, Op] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
}


def dtype_pairs() -> Iterator[Case]:
    for left, right in itertools.product(DTYPES, repeat=2):
        layouts: list[tuple[list[int], list[int], dict[str, Op]]] = [
            ([3], [3], {**ARITHMETIC, "compare": compare}),
            ([3, 1, 4, 1], [2, 1, 1], {**ARITHMETIC, "compare": compare}),
            ([3], [], {"*": operator.mul}),
            ([], [3], {"*": operator.mul}),
            ([], [], {"*": operator.mul}),
        ]
        for a, b, ops in layouts:
            for name, op in ops.items():
                x, y = sample(a, left, 1), sample(b, right, 7)
                yield f"{left}{a} {name} {right}{b}", partial(op, x, y)
        positive = sample([6], left).double().abs().to(DTYPES[left])
        yield f"{left} to {right}", partial(positive.to, DTYPES[right])


def numbers() -> Iterator[Case]:
    for dtype, number in itertools.product(DTYPES, [2, 2.5]):
        x = sample([3], dtype, 1)
        for name, op in ARITHMETIC.items():
            yield f"{dtype} {name} {number}", partial(op, x, number)
            yield f"{number} {name} {dtype}", partial(op, number, x)
        yield f"{dtype} compare {number}", partial(compare, x, number)
        yield f"{dtype} pow {number}", partial(torch.pow, x, number)
        yield f"{dtype} clamp {number}", partial(torch.clamp, x, number, number + number)
        yield f"{dtype} where {number}", partial(x.where, sample([3], "bool"), number)


def functions() -> Iterator[Case]:
    plain = """sign reciprocal exp log sqrt rsqrt sin cos erf tanh sigmoid abs square floor ceil
        round relu neg sum mean var max min argmax argmin"""
    ops: dict[str, Op] = {name: getattr(torch, name) for name in plain.split()}
    ops |= {name: getattr(F, name) for name in ["gelu", "silu", "elu", "mish", "softplus"]}
    ops |= {
        "is_nan": torch.isnan,
        "is_finite": torch.isfinite,
        "gelu_tanh": partial(F.gelu, approximate="tanh"),
        "log_sigmoid": F.logsigmoid,
        "all": lambda x: x.all().bool(),
        "any": lambda x: x.any().bool(),
    }
    along: dict[str, Op] = {
        name: getattr(torch, name) for name in ["sum", "mean", "var", "argmax", "argmin"]
    }
    along |= {
        "max": torch.amax,
        "min": torch.amin,
        "all": lambda x, **where: x.all(**where).bool(),
        "any": lambda x, **where: x.any(**where).bool(),
    }
    for name, op in along.items():
        ops[f"{name}_dim"] = partial(op, dim=0)
        ops[f"{name}_keepdim"] = partial(op, dim=0, keepdim=True)
    for name in ["softmax", "log_softmax", "cumsum"]:
        ops[name] = partial(getattr(torch, name), dim=0)
    for (name, op), dtype in itertools.product(ops.items(), DTYPES):
        yield f"{name} {dtype}", partial(op, sample([2, 3], dtype))


BROADCASTS: list[tuple[list[int], list[int]]] = [
    ([], [2, 3]),
    ([3], [2, 3]),
    ([3, 1], [1, 4]),
    ([1], [1]),
    ([0], [2, 1]),
    ([3, 1, 4, 1], [2, 1, 1]),
    ([2, 1, 2, 1, 2, 1], [2, 1, 2, 1, 2]),
]
FACTORS = (
    [[3], [2, 3], [4, 2, 3], [2, 1, 2, 3], [2, 1, 1, 1, 2, 3]],
    [[3], [3, 2], [4, 3, 2], [1, 3, 2], [2, 4, 3, 2]],
)


def shapes() -> Iterator[Case]:
    for a, b in BROADCASTS:
        yield f"broadcast {a} {b}", partial(torch.sub, sample(a), sample(b, salt=3))
        yield f"broadcast {b} {a}", partial(torch.sub, sample(b), sample(a, salt=3))
    for a, b in itertools.product(*FACTORS):
        yield f"matmul {a} {b}", partial(torch.matmul, sample(a), sample(b, salt=3))
    for dtype in DTYPES:
        yield f"matmul {dtype}", partial(torch.matmul, sample([2, 3], dtype), sample([3], dtype))


def operations() -> Iterator[Case]:
    x, y, mask = sample([2, 3, 4]), sample([2, 3, 4], salt=3), sample([3, 1], "bool")
    weight, row, ids = sample([5, 4], salt=1), sample([4], salt=2), torch.tensor([[2, 0, 1]] * 2)
    keys, values = sample([2, 5, 4], salt=1), sample([2, 5, 2], salt=2)
    attend, visible = F.scaled_dot_product_attention, torch.ones(3, 5, dtype=torch.bool)
    results = {
        "select": x[:, -1],
        "narrow": x[:, :, 1:3],
        "split": x[:, :, 2:],
        "chunk": x.chunk(2, 1)[1],
        "index_select": x.index_select(1, ids[0]),
        "take_along": x.gather(2, ids[..., None]),
        "reshape": x.transpose(0, 1).reshape(4, 6),
        "flatten": x.flatten(),
        "transpose": x.transpose(0, 2),
        "t": x.mT,
        "permute": x.permute(2, 0, 1),
        "unsqueeze": x.unsqueeze(-2),
        "squeeze": mask.squeeze(1),
        "expand_as": row.expand_as(x),
        "tril": x.tril(1),
        "triu": x.triu(-1),
        "cat": torch.cat([x, keys], 1),
        "cat promoted": torch.cat([sample([2], "i32"), sample([3], "f16")]),
        "cat_all": torch.cat([x, y, x], -1),
        "stack": torch.stack([x, y], 1),
        "topk values": x.topk(2).values,
        "topk indices": x.topk(2).indices,
        "where": torch.where(mask, row, y),
        "masked_fill": row.masked_fill(mask, -math.inf),
        "pow": x.abs().pow(row),
        "maximum": x.maximum(row),
        "minimum": x.clamp(max=1.0),
        "logic": (mask & (x > 0)) | (~mask ^ (y > 0)),
        "leaky_relu": F.leaky_relu(x, 0.2),
        "linear": F.linear(x, weight, sample([5])),
        "embedding": F.embedding(ids, weight),
        "layer_norm": F.layer_norm(x, [4], row, sample([4]), 1e-5),
        "attention": attend(x, keys, values),
        "masked_attention": attend(x, keys, values, sample([3, 5], "bool")),
        "causal_attention": attend(x, y, y, is_causal=True),
        "causal_attention after a cache": attend(x, keys, values, visible.tril(2)),
        "cross_entropy": F.cross_entropy(x.mT, ids),
        "mse_loss": F.mse_loss(x, y),
        "l1_loss": F.l1_loss(x, y),
        "binary_cross_entropy": F.binary_cross_entropy_with_logits(x, y.sigmoid()),
        "arange": torch.arange(-2, 3, dtype=torch.float16),
    }
    for name, result in results.items():
        yield name, result.clone


def written(write: Callable[[Tensor], object]) -> Tensor:
    x = sample([2, 3, 4])
    write(x)
    return x


def arrangements() -> Iterator[Case]:
    x, row, two = sample([2, 3, 4]), sample([4], salt=2), sample([2, 2, 4], salt=3)
    results = {
        "sort values": x.sort(dim=1, stable=True).values,
        "sort indices": x.sort(dim=1, stable=True).indices,
        "sort descending": x.floor().abs().sort(descending=True, stable=True).indices,
        "flip": x.flip(1),
        "roll": x.roll(-1, -1),
        "repeat_interleave": x.repeat_interleave(2, 1),
        "pad": F.pad(x, [0, 0, 1, 2], value=9.0),
        "normalize": F.normalize(x, dim=1),
        "one_hot": F.one_hot(torch.tensor([[2, 0, 1]] * 2), 4),
        "outer": sample([3], "i64").outer(row),
        "copy_": written(lambda x: x[:, 1].copy_(row)),
        "fill_": written(lambda x: x[..., 1:3].fill_(7)),
        "masked_fill_": written(lambda x: x.masked_fill_(sample([3, 1], "bool"), -1.5)),
        "lerp_": written(lambda x: x.lerp_(row, 0.25)),
        "slice_assign_": written(lambda x: x[:, 1:3].copy_(two)),
        "index_put_": written(lambda x: x.index_copy_(1, torch.tensor([2, 0]), two)),
    }
    for name, result in results.items():
        yield name, result.clone


def options() -> Iterator[Case]:
    q, k, v = sample([2, 4, 3, 4]), sample([2, 2, 5, 4], salt=1), sample([2, 2, 5, 2], salt=2)
    attend = partial(F.scaled_dot_product_attention, enable_gqa=True)
    is_text = torch.tensor([[True] * 5, [False] * 3 + [True] * 2])[:, None, None]
    seen = is_text & torch.ones(3, 5, dtype=torch.bool).tril(2)
    logits, ids = sample([2, 3, 4]).mT, torch.tensor([[2, -100, 1], [3, 0, 1]])
    x, row, variance = sample([2, 4, 4]), sample([4], salt=2), torch.ones(4)
    kernel, bias = sample([6, 2, 2], salt=1), sample([6], salt=2)
    results = {
        "attend grouped": attend(q, k, v, scale=0.3),
        "attend padded": attend(q, k, v, seen),
        "attend biased": attend(q, k, v, sample([4, 3, 5], salt=3).where(seen, -math.inf)),
        "attend one query": attend(q[:, :, 2:], k, v, is_text),
        "attend square": attend(q, k[:, :, :3], k[:, :, :3], is_causal=True),
        "cross_entropy weighted": F.cross_entropy(logits, ids, row.abs(), label_smoothing=0.1),
        "cross_entropy each": F.cross_entropy(logits, ids, reduction="none"),
        "cross_entropy sum": F.cross_entropy(
            logits, ids.abs().clamp(max=3), ignore_index=1, reduction="sum"
        ),
        "RmsNorm": F.rms_norm(x, [4], row),
        "GroupNorm": F.group_norm(x, 2, row),
        "RmsNorm mixed": F.rms_norm(x, [4], row).bfloat16(),
        "GroupNorm mixed": F.group_norm(x, 2, row).half(),
        "LayerNorm mixed": F.layer_norm(x, [4], row).bfloat16(),
        "BatchNorm2d mixed": F.batch_norm(
            x.bfloat16()[..., None], torch.zeros(4), variance, training=True
        ),
        "BatchNorm2d mixed variance": variance,
        "Conv1d": F.conv1d(x, kernel, bias, stride=2, padding=1, dilation=2, groups=2),
    }
    for name, result in results.items():
        yield name, result.clone


def gradients() -> Iterator[Case]:
    x, ids = sample([2, 3, 4]) / 4, torch.tensor([[2, 0, 1]] * 2)
    weight, bias = sample([4, 4], salt=1).requires_grad_(), sample([4], "f64", 2).requires_grad_()
    hidden = (x @ weight + bias).tanh()
    mixed = F.scaled_dot_product_attention(hidden, hidden, hidden, is_causal=True)
    penalty = F.mse_loss(hidden, x.double()) / weight.abs().sum()
    loss = F.cross_entropy(F.gelu(mixed).mT, ids) + penalty
    slopes = torch.autograd.grad(loss, [weight, bias])
    yield "loss", loss.detach
    yield "gradient of weight", slopes[0].clone
    yield "gradient of bias", slopes[1].clone


def seeded() -> Iterator[Case]:
    torch.manual_seed(7)
    yield "seeded randn", torch.randn(2, 3).clone
    yield "seeded rand", torch.rand(4, dtype=torch.float64).clone
    yield "seeded randint", torch.randint(-5, 5, [6]).clone
    yield "seeded dropout", F.dropout(torch.ones(8), 0.5).clone


def line(name: str, compute: Callable[[], Tensor]) -> str:
    try:
        result = compute()
    except RuntimeError:
        return f"{name} | refused\n"
    elements = " ".join(f"{value:.7g}" for value in result.double().flatten().tolist())
    return f"{name} | {NAMES[result.dtype]} | {list(result.shape)} | {elements}".rstrip() + "\n"


def main() -> None:
    groups = [dtype_pairs, numbers, functions, shapes, operations]
    groups += [arrangements, options, gradients, seeded]
    lines = dict.fromkeys(line(*case) for group in groups for case in group())
    header = f"# Written by scripts/tensor_reference.py with PyTorch {torch.__version__}.\n"
    OUTPUT.write_text(header + "".join(lines))


if __name__ == "__main__":
    main()
