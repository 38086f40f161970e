"""YAML 1.2's scalars for PyYAML, which by itself reads `no` as false, `010` as 8, `14:35` as 875 and `1e-3` as text."""

import re
from typing import Any

import yaml
from yaml.composer import Composer
from yaml.constructor import ConstructorError

TAG = "tag:yaml.org,2002:"
SCALARS = {
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(\d[\d_]*|0b[01_]+|0o[0-7_]+|0x[\da-fA-F_]+)",
    "float": r"[-+]?((\d[\d_]*\.?[\d_]*|\.\d[\d_]*)([eE][-+]?\d+)?|\.(inf|Inf|INF))|\.(nan|NaN|NAN)",
    "null": r"~|null|Null|NULL|",
    "merge": r"<<",
}


class Loader(Composer, yaml.CSafeLoader):
    """libyaml scans, since PyYAML's own scanner refuses tabs and question marks inside brackets.

    Nodes are put together in Python, where deep nesting is an exception and a repeated key can be refused.
    """

    def __init__(self, stream: bytes) -> None:
        yaml.CSafeLoader.__init__(self, stream)
        Composer.__init__(self)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if (key.tag, key.value) in seen:
                    raise ConstructorError(problem=f"found duplicate key {key.value!r}", problem_mark=key.start_mark)
                seen.add((key.tag, key.value))
        return node


def _integer(loader: Loader, node: yaml.ScalarNode) -> int:
    digits = loader.construct_scalar(node).replace("_", "")
    return int(digits, 10 if digits.lstrip("+-").isdecimal() else 0)


Loader.add_constructor(f"{TAG}int", _integer)
Loader.yaml_implicit_resolvers = {
    None: [(f"{TAG}{name}", re.compile(rf"({pattern})\Z", re.ASCII)) for name, pattern in SCALARS.items()]
}
