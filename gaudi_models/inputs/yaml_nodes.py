"""A YAML file whose every value knows its line, so that an error can name it."""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from gaudi_models.base.files import read_with_plain_newlines
from gaudi_models.errors import GaudiModelsError, spelling_hint

_MERGE = "tag:yaml.org,2002:merge"


@dataclass(frozen=True)
class Node:
    """A value stays the text that was typed, so `1.10` and `no` mean what they say."""

    path: Path
    name: str  # of its key
    _node: yaml.Node
    line: int

    @classmethod
    def read(cls, path: Path) -> "Node":
        try:
            root = yaml.compose(read_with_plain_newlines(path), yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            begun = f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
            raise GaudiModelsError(f"{path}, line {line}: not valid YAML{begun} ({error.problem})") from error
        except (yaml.YAMLError, RecursionError) as error:
            raise GaudiModelsError(f"{path} is not valid YAML ({str(error).splitlines()[0]})") from error
        if root is None:
            raise GaudiModelsError(f"{path} is empty")
        return cls(path, "the file", root, root.start_mark.line + 1)

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.line}"

    @property
    def is_mapping(self) -> bool:
        return isinstance(self._node, yaml.MappingNode)

    @property
    def is_list(self) -> bool:
        return isinstance(self._node, yaml.SequenceNode)

    @property
    def truth(self) -> bool | None:
        """It is None unless YAML reads the value as true or false."""
        return (
            yaml.SafeLoader.bool_values.get(str(self._node.value).lower()) if self._node.tag.endswith(":bool") else None
        )

    def error(self, message: str) -> GaudiModelsError:
        return GaudiModelsError(f"{self.place}: {message}")

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except GaudiModelsError as error:
            raise self.error(str(error)) from error

    def text(self) -> str:
        if not isinstance(self._node, yaml.ScalarNode):
            raise self.error(f"{self.name} must be one value")
        if self._node.tag.endswith(":null") or not self._node.value.strip():
            raise self.error(f"{self.name} has no value")
        return self._node.value.strip()

    def at(self, words: str) -> "Node":
        """Returns the node with the line that holds these words, if its text runs over several."""
        start, end = self._node.start_mark, self._node.end_mark
        found = (start.buffer or "").find(words, start.pointer, end.pointer)
        return self if found < 0 else replace(self, line=(start.buffer or "").count("\n", 0, found) + 1)

    def items(self) -> list["Node"]:
        """A single value counts as a list of one."""
        if not self.is_list:
            return [self]
        if not self._node.value:
            raise self.error(f"{self.name} is an empty list")
        return [replace(self, _node=each, line=each.start_mark.line + 1) for each in self._node.value]

    def mapping(self, keys: Collection[str] | None = None, within: tuple[yaml.Node, ...] = ()) -> dict[str, "Node"]:
        """Refuses a key that stands twice, or that is not among `keys`. It follows YAML's merge key, `<<`."""
        if not self.is_mapping or self._node in within:
            raise self.error(f"{self.name} must hold keys and their values")
        found: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key, value in self._node.value:
            line = key.start_mark.line + 1
            node = Node(self.path, Node(self.path, "a key", key, line).text(), value, line)
            if key.tag == _MERGE:
                for each in node.items():
                    merged = each.mapping(keys, (*within, self._node)) | merged
            elif keys is not None and node.name not in keys:
                hint = spelling_hint(node.name, keys) or f"; the keys here are {', '.join(keys)}"
                raise node.error(f"there is no key {node.name!r}{hint}")
            elif found.setdefault(node.name, node) is not node:
                raise node.error(f"{node.name} is given twice, here and on line {found[node.name].line}")
        return merged | found
