"""How evenly a router spreads its tokens, from how often it chose each expert."""

from dataclasses import dataclass

import numpy as np

_FEWEST_TOKENS, _FEWEST_CHOICES_PER_EXPERT = 64, 8  # with fewer, an even router may look lopsided by chance
_NEARLY_ALL = 0.99
_FEW_EXPERTS = 1 / 8


@dataclass(frozen=True)
class ExpertLoad:
    """Of one layer. Each token chooses the same number of experts."""

    choices: np.ndarray
    tokens: int

    def __add__(self, other: "ExpertLoad") -> "ExpertLoad":
        return ExpertLoad(self.choices + other.choices, self.tokens + other.tokens)

    @property
    def loads(self) -> np.ndarray:
        """Each expert's tokens over an even share."""
        return self.choices / self.choices.mean()

    @property
    def dead_fraction(self) -> float:
        return float((self.choices == 0).mean())

    @property
    def is_enough_to_judge(self) -> bool:
        return self.tokens >= _FEWEST_TOKENS and self.choices.mean() >= _FEWEST_CHOICES_PER_EXPERT

    def collapse(self) -> str | None:
        """How the routing has collapsed, if it has. Where a token takes most experts, there is little to choose."""
        experts, per_token = len(self.choices), self.choices.sum() / self.tokens
        if 2 * per_token > experts:
            return None
        if (share := self.choices.max() / self.tokens) >= _NEARLY_ALL:
            return f"expert {self.choices.argmax()} of {experts} gets {share:.0%} of the tokens"
        shares = self.choices[self.choices > 0] / self.choices.sum()
        in_effect = np.exp(-(shares * np.log(shares)).sum())  # as many evenly loaded experts have the same entropy
        if in_effect <= _FEW_EXPERTS * experts:
            return f"in effect {in_effect:.1f} of its {experts} experts do the work"
        return None
