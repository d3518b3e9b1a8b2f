"""Splits a Markdown file into its YAML front matter and its text."""

import json
import re
from typing import Any

import yaml

from mobula.policies.errors import InputError
from mobula.runtime.plugins.files import fold, folded, plain_json, well_formed

LARGEST_HEADER = 1 << 16
_OPENING = re.compile(r"\s*---[^\S\n]*\n")
_CLOSING = re.compile(r"^---[^\S\n]*$", re.MULTILINE)
_PROSE = re.compile(r"^((?:name|description|argument-hint): +)([^\s'\"|>].*(?:\n[ \t]+\S.*)*)", re.MULTILINE | re.I)


class _Loader(yaml.BaseLoader):
    """Every scalar is text or null, so that the name `no` and the model `4.10` stay as written."""

    def construct_scalar(self, node: Any) -> Any:
        if node.style is None and node.value in ("", "~", "null"):
            return None
        return well_formed(super().construct_scalar(node))

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):  # a few nested aliases can stand for gigabytes
            raise InputError("the front matter has a YAML alias. Write the value out, or quote a leading `*`.")
        return super().compose_node(parent, index)

    def construct_document(self, node: Any) -> Any:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if fold(key.value) in seen:
                raise InputError(f"line {key.start_mark.line + 1} sets `{key.value}` again. Keep one.")
            seen.add(fold(key.value))
        return super().construct_document(node)


def split(text: str) -> tuple[dict[str, Any] | None, str]:
    """The fields under folded keys, or None if there is no front matter, and the rest."""
    if not (opening := _OPENING.match(text)):
        return None, text.strip()
    if not (closing := _CLOSING.search(text, opening.end())):
        raise InputError("the front matter has no closing `---` line.")
    if closing.start() > LARGEST_HEADER:
        raise InputError(f"the front matter is larger than {LARGEST_HEADER >> 10} KB.")
    header = "\n" * opening[0].count("\n") + text[opening.end() : closing.start()]  # errors then give the file's lines
    fields = _parse(header.replace("\N{NO-BREAK SPACE}", " ")) or {}  # as pasted from a web page
    if not isinstance(fields, dict):
        raise InputError("the front matter must be lines of `key: value`.")
    return folded(plain_json(fields)), text[closing.end() :].strip()


def _parse(header: str) -> Any:
    try:
        return yaml.load(_PROSE.sub(_quote, header), _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"invalid YAML at line {line}: {error.problem}.") from None
    except yaml.YAMLError:
        raise InputError("the front matter holds a control character. Remove it.") from None


def _quote(match: re.Match[str]) -> str:
    """People write `description: Use when: ...`, which Claude Code accepts and YAML does not."""
    key, value = match.groups()
    return key + json.dumps(value, ensure_ascii=False).replace("\\n ", "\n ") if re.search(r":\s", value) else match[0]
