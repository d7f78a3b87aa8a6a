"""A module's parameters, without the cost of torch's walk over its submodules in every step."""

from torch import nn


class NamedParameters:
    """``module.named_parameters()``, which is taken again only if a submodule or a parameter has come or gone."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._walk()

    def __call__(self) -> dict[str, nn.Parameter]:
        """The caller must not change the dictionary."""
        if self._identities != self._identify():
            self._walk()
        return self._named

    def _walk(self) -> None:
        # Holding the modules and the parameters keeps their identities from going to other objects.
        self._modules, self._named = list(self._module.modules()), dict(self._module.named_parameters())
        self._identities = self._identify()

    def _identify(self) -> list[tuple[str, int]]:
        tables = [table for module in self._modules for table in (module._modules, module._parameters) if table]
        return [(name, id(member)) for table in tables for name, member in table.items()]
