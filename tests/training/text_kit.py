"""Tiny models and batches that behave like Hugging Face's, and the loop that their user would write."""

from collections import OrderedDict, UserDict

import torch
import torch.nn.functional as F
from torch import nn

from gpujobs import train_multi
from tests.training.cases import bits
from tests.training.torch_kit import weights

WORDS, IGNORED = 11, -100


class Encoding(UserDict):
    """Like `BatchEncoding`, a Mapping that is no dict."""


class Output(OrderedDict):
    def __getattr__(self, name):
        if name not in self:
            raise AttributeError(name)
        return self[name]


class Cache:
    pass


class Adapted(nn.Module):
    """A dense layer with a LoRA pair."""

    def __init__(self, width):
        super().__init__()
        self.base, self.down, self.up = nn.Linear(width, width), nn.Linear(width, 1), nn.Linear(1, width)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class Text(nn.Module):
    def __init__(self, task="causal", form=Output, dropout=0.0, width=8):
        super().__init__()
        self.task, self.form, self.dropout = task, form, dropout
        self.words, self.query = nn.Embedding(WORDS, width), Adapted(width)
        self.head = nn.Linear(width, WORDS, bias=False)
        self.head.weight = self.words.weight
        self.register_buffer("positions", torch.arange(64) / 64, persistent=False)

    def forward(self, input_ids, attention_mask, labels=None, **others):
        x = self.words(input_ids) + self.positions[: input_ids.shape[1], None]
        visible = attention_mask.bool()[:, None]
        if self.task == "causal":
            visible = visible & torch.ones_like(input_ids[:1] == input_ids[:1].T).tril()
        attended = F.scaled_dot_product_attention(self.query(x), x, x, visible)
        logits = self.head(F.dropout(attended, self.dropout, self.training))
        logits = logits[:, 0] if self.task in ("sequence", "contrastive") else logits
        if labels is None:
            return Output(logits=logits, cache=Cache())
        loss = self.loss_of(logits, labels, **others)
        return (loss, logits) if self.form is tuple else self.form(loss=loss, logits=logits, cache=Cache())

    def loss_of(self, logits, labels, num_items_in_batch=None, **others):
        if self.task == "contrastive":
            return F.cross_entropy(logits @ logits.T / 50, torch.arange(len(logits), device=logits.device))
        if self.task == "causal":
            labels = F.pad(labels, (0, 1), value=IGNORED)[:, 1:]
        logits, labels = logits.reshape(-1, WORDS), labels.reshape(-1)
        if self.task == "by hand":
            counted = labels != IGNORED
            return (F.cross_entropy(logits, labels, reduction="none") * counted).sum() / counted.sum()
        if self.task == "divided by a number":
            return F.cross_entropy(logits, labels, reduction="sum") / int((labels != IGNORED).sum())
        if num_items_in_batch is not None:
            return F.cross_entropy(logits, labels, reduction="sum") / num_items_in_batch
        loss = nn.CrossEntropyLoss()(logits, labels)
        return loss + 0.1 * logits.square().mean() if self.task == "two terms" else loss


def model(*arguments, seed=0, kind=Text, **options):
    torch.manual_seed(seed)
    return kind(*arguments, **options).double()


def lora(*arguments, **options):
    net = model(*arguments, **options).requires_grad_(False)
    net.query.down.requires_grad_(True), net.query.up.requires_grad_(True)
    return net


def batch(lengths, seed=0, task="causal"):
    ids = torch.randint(WORDS, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(seed))
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    labels = ids[:, 0] % 3 if task in ("sequence", "contrastive") else ids.masked_fill(~mask, IGNORED)
    return Encoding(input_ids=ids, attention_mask=mask.long(), labels=labels)


def batches(task="causal"):
    """The first has even lengths, the third a half with no token to predict, and the last one sample."""
    lengths = [4, 4, 4, 4], [9, 8, 7, 2, 3], [6, 5, 1, 1], [2, 3, 12, 9, 4, 4], [5]
    return [batch(each, seed, task) for seed, each in enumerate(lengths)]


def stream(start=0):
    """It never ends, and draws its lengths from the global generator."""
    while True:
        yield batch(torch.randint(2, 9, (6,)).tolist(), start := start + 1)


def sgd(net):
    return torch.optim.SGD(net.parameters(), 0.1, momentum=0.5)


def short_run(devices, net, **options):
    """The bits and the scores after a few steps on a stream."""
    options = {"steps": 4, "validate_every": 2, "validate": batches(), "microbatch": 2} | options
    history = train_multi(stream(), devices, model=net, optimizer=sgd, on_step=lambda record: None, **options)
    return bits(weights(net)), history.val_loss


def own_loss(net, each):
    output = net(**each)
    return output[0] if isinstance(output, tuple) else output["loss"]


def loop(net, data, optimizer=None, loss=own_loss, after=lambda record: None):
    """Returns each step's loss."""
    optimizer, losses = optimizer or sgd(net), []
    for step, each in enumerate(data, 1):
        optimizer.zero_grad()
        (value := loss(net, each)).backward()
        optimizer.step()
        losses.append(value.item())
        after({"step": step})
    return losses
