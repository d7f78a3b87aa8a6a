"""Counting the routers' choices, without padding and without waiting for the device."""

import inspect
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_safety.callbacks._routers.listening import Router
from lightning_safety.callbacks._shared.protocol import StepControl
from lightning_safety.compat.torch.compile import listening
from lightning_safety.distributed.host_group import HostGroup
from lightning_safety.measure.expert_load import ExpertLoad
from lightning_safety.measure.tokens import find_rows


class Tally:
    """This rank's counts. All layers that saw the same tokens are counted in one go, when the batch has ended.

    ``counts`` says whether this rank is to count at all, under a strategy that has no ``control``.
    """

    def __init__(self, routers: list[Router], control: StepControl | None, counts: bool, undo: ExitStack) -> None:
        self._routers, self._control, self._counts = routers, control, counts
        # A layer's row has a place for each expert, one for the choices of no expert, and one for its tokens.
        self._starts = list(accumulate((router.experts + 2 for router in routers), initial=0))
        self._pad_token_id = getattr(getattr(routers[0].model, "config", None), "pad_token_id", None)
        self._rows: Tensor | None = None
        self._is_training = False
        self._in_batch: Tensor | None = None  # the real tokens, as far as the batch tells
        self._real: Tensor | None = None  # those of the call that is under way
        self._without_gradients: dict[nn.Module | None, bool] = {}  # of each model's latest call
        self._own: dict[tuple[nn.Module | None, int], Tensor] = {}  # this rank's of them, by model and tokens seen
        self._heard: dict[tuple[Tensor, int], list[tuple[int, Tensor]]] = defaultdict(list)
        self._places: dict[tuple[int, ...], Tensor] = {}
        for index, router in enumerate(routers):
            router.listen(partial(self._hear, index), undo)
        for model in {router.model for router in routers if router.model is not None}:
            names = list(inspect.signature(model.forward).parameters)
            undo.enter_context(listening(model, before=partial(self._before_model, names)))

    def start(self, batch: Any) -> None:
        rows = find_rows(batch, self._pad_token_id)
        self._is_training, self._real = True, rows[0].real if len(rows) == 1 else None
        self._in_batch = self._real

    def stop(self) -> None:
        for (own, _), heard in self._heard.items():
            layers, choices = zip(*heard, strict=True)
            starts, experts = self._place(layers, own.device)
            if self._rows is None:
                self._rows = own.new_zeros(self._starts[-1], dtype=torch.long)
            places = torch.stack(choices).clamp(min=-1).minimum(experts) % (experts + 1) + starts
            self._rows.index_add_(0, places.flatten(), own.long()[:, None].expand_as(places).flatten())
            self._rows.index_add_(0, (starts + experts + 1).flatten(), own.sum().expand(len(layers)))
        self._is_training, self._in_batch, self._real = False, None, None
        self._heard.clear()
        self._own.clear()
        self._without_gradients.clear()

    def take(self, hosts: HostGroup) -> dict[Router, ExpertLoad]:
        """The whole job's loads since the last call, of the layers that have had tokens. A collective call."""
        own = np.zeros(self._starts[-1], np.int64) if self._rows is None else self._rows.cpu().numpy()
        rows, self._rows = np.split(hosts.reduce(own, np.add), self._starts[1:-1]), None
        loads = {router: ExpertLoad(row[:-2], int(row[-1])) for router, row in zip(self._routers, rows, strict=True)}
        return {router: load for router, load in loads.items() if load.choices.any()}

    def _before_model(self, names: list[str], model: nn.Module, args: Any, kwargs: Any) -> None:
        """The step may give the model other rows than the batch has, as for DPO."""
        if torch.compiler.is_compiling() or not self._is_training:
            return
        # Not asked at the router, which a reentrant checkpoint runs without gradients too.
        self._without_gradients[model] = not torch.is_grad_enabled()
        given = dict(zip(names, args, strict=False)) | kwargs
        tokens = next((given[name] for name in ("input_ids", "inputs_embeds") if given.get(name) is not None), None)
        self._own.clear()
        self._real = real = None if tokens is None else tokens.new_ones(tokens.shape[:2], dtype=torch.bool)
        for mask in (given.get("attention_mask"), self._in_batch):
            if real is not None and isinstance(mask, Tensor) and mask.shape == real.shape:
                real &= mask.to(real.device) != 0

    def _hear(self, index: int, choices: Tensor) -> None:
        router = self._routers[index]
        if not (self._is_training and self._counts and choices.numel()) or self._without_gradients.get(router.model):
            return
        if choices.shape[1:] == (1, router.experts):  # Switch's are one-hot, and all zero for a token that it drops
            choices = torch.where(choices.any(-1), choices.argmax(-1), router.experts)
        choices = choices.reshape(-1, choices.shape[-1])
        if (key := (router.model, len(choices))) not in self._own:
            self._own[key] = self._own_tokens(router, len(choices), choices.device)
        own = self._own[key]
        self._heard[own, choices.shape[-1]].append((index, choices.to(own.device, torch.long)))

    def _own_tokens(self, router: Router, seen: int, device: torch.device) -> Tensor:
        """Where the tokens cannot be matched with the rows, all are taken to be real."""
        for real in (self._real, torch.ones(1, seen, dtype=torch.bool, device=device)):
            if real is not None and self._control is not None:
                real = self._control.own_tokens(router.module, real.to(device), seen)
            if real is not None and real.numel() == seen:
                return real.flatten().to(device)
        return torch.zeros(seen, dtype=torch.bool, device=device)

    def _place(self, layers: tuple[int, ...], device: torch.device) -> tuple[Tensor, ...]:
        """Where these layers' rows start, and their numbers of experts. They are copied to the device once."""
        if layers not in self._places:
            pairs = [(self._starts[index], self._routers[index].experts) for index in layers]
            self._places[layers] = torch.tensor(pairs, device=device).T[..., None, None]
        return self._places[layers].unbind()
