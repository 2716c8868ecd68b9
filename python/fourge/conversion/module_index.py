"""Finds the modules and parameters that a model holds under more than one name."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase

from torch import nn


def as_patterns(label: str, given: str | Iterable[str] | None) -> list[str]:
    if given is None:
        return []
    patterns = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise ValueError(f"{label} holds {pattern!r}, but must be patterns of module names, as strings")
    return patterns


class ModuleIndex:
    """Holds only names, so it keeps nothing alive that the model has dropped."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        modules: defaultdict[int, list[str]] = defaultdict(list)
        for name, module in model.named_modules(remove_duplicate=False):
            modules[id(module)].append(name)
        tensors: defaultdict[int, list[str]] = defaultdict(list)
        for name, tensor in model.named_parameters(remove_duplicate=False):
            tensors[id(tensor)].append(name)
        self._aliases = {name: names for names in (*modules.values(), *tensors.values()) for name in names}

    def aliases(self, name: str) -> list[str]:
        """All the names of a module or parameter, this one included."""
        return self._aliases[name]

    def first_match(self, name: str, patterns: Sequence[str]) -> str | None:
        """The first pattern that matches whole parts of one of a module's names."""
        for pattern in patterns:
            if any(fnmatchcase(f".{alias}.", f"*.{pattern}.*") for alias in self.aliases(name)):
                return pattern
        return None

    def first_names(self, wanted: Callable[[nn.Module], bool]) -> list[str]:
        return [name for name, module in self.model.named_modules() if wanted(module)]

    def parent(self, name: str) -> nn.Module:
        return self.model.get_submodule(name.rpartition(".")[0])

    def replace(self, name: str, module: nn.Module) -> None:
        for alias in self.aliases(name):
            self.model.set_submodule(alias, module)
