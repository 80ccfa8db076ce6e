"""Prompt templates. Queries and snippets are passed as values, never as template source."""

import hashlib
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import jinja2
from jinja2 import meta, nodes

from harness._utils.formatting import collapse_whitespace
from harness._utils.imports import get_bundled_path
from harness._utils.values import suggest_name
from harness.core import InputError, Message, Snippet, SnippetWithFields, append_fields

_WITHOUT_SYSTEM = '{% extends "prompt" %}{% block system %}{% endblock %}'
_RENDERED_METHOD = re.compile(r"(?:built-in|bound) method (\S+) of ")
_VARIABLES_COMMENT = re.compile(r"\{# harness variables: ([^#]*) #\}\Z")


class _TemplateFields(dict[str, Any]):
    def __missing__(self, name: str) -> jinja2.Undefined:
        """A document may lack a field, which then renders as empty text."""
        return jinja2.ChainableUndefined(name=name)


def _get_accessed_name(node: nodes.Node) -> object:
    """The name in `x.name` or `x["name"]`."""
    if isinstance(node, nodes.Getitem):
        return getattr(node.arg, "value", None)
    return node.attr if isinstance(node, nodes.Getattr) else None


class Prompt:
    """A template that does not use `snippet.fields` gets the fields after each text. One that does
    not use `instruction` gets the instruction at the end of the system message."""

    def __init__(self, name: str, source: str) -> None:
        self.name, self.source = name, source
        self.wants_json = '"ranking"' in source
        self.accepts_yes_no = bool(re.search(r"\byes\b", source, re.IGNORECASE))
        environment = jinja2.Environment(
            loader=jinja2.DictLoader({"prompt": source}),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            auto_reload=False,
        )
        environment.globals = {"range": range}
        if match := _VARIABLES_COMMENT.search(source):
            environment.globals |= json.loads(match[1])
        try:
            self._template = environment.get_template("prompt")
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"prompt {name}, line {error.lineno}: {error.message}") from None
        tree = environment.parse(source)
        accesses: list[Any] = list(tree.find_all((nodes.Getattr, nodes.Getitem)))
        self._uses_instruction = "instruction" in meta.find_undeclared_variables(tree)
        self._uses_fields = "fields" in map(_get_accessed_name, accesses)
        names = (_get_accessed_name(n) for n in accesses if _get_accessed_name(n.node) == "fields")
        self._field_names = [n for n in names if isinstance(n, str) and not hasattr(dict, n)]
        has_system = "system" in self._template.blocks
        self._user_template = (
            environment.from_string(_WITHOUT_SYSTEM) if has_system else self._template
        )
        # Jinja copies them for each render, which is slow for its ChainMap.
        self._template.globals = self._user_template.globals = environment.globals

    @classmethod
    def from_name(cls, name: str, directory: Path = Path()) -> Prompt:
        """Loads the bundled prompt `name`, or else the file `name` in `directory`."""
        bundled_paths = {
            file.stem: file for file in sorted(get_bundled_path("prompts").glob("*.j2"))
        }
        try:
            return cls(
                name, (bundled_paths.get(name) or directory / name).read_text(encoding="utf-8-sig")
            )
        except FileNotFoundError:
            feed_names = [stem for stem in bundled_paths if stem.startswith("history")]
            suggestion = suggest_name(name, bundled_paths, feed_names)
            raise InputError(f"there is no prompt {directory / name}. {suggestion}") from None
        except (OSError, ValueError) as error:
            raise InputError(f"prompt {name}: {error}") from None

    def with_variables(self, variables: Mapping[str, object]) -> Prompt:
        """They become a comment in the source, from which a saved result rebuilds each message."""
        if not variables:
            return self
        encoded = json.dumps(variables).replace("#", r"\u0023")
        return Prompt(self.name, f"{self.source}{{# harness variables: {encoded} #}}")

    def render_messages(
        self, query: str, snippets: Sequence[Snippet], instruction: str = "", **variables: object
    ) -> tuple[Message, ...]:
        if self._uses_fields:
            snippets = [
                SnippetWithFields(*s).set_fields(_TemplateFields(s.fields)) for s in snippets
            ]
        else:
            snippets = append_fields(snippets)
        query, system_text = collapse_whitespace(query), ""
        values = {"query": query, "snippets": snippets, "instruction": instruction, **variables}
        try:
            user_message = Message("user", self._user_template.render(values).strip())
            if self._user_template is not self._template:
                context = self._template.new_context(values)
                system_text = "".join(self._template.blocks["system"](context)).strip()
        except Exception as error:
            raise InputError(f"prompt {self.name}: {error}") from None
        if instruction and not self._uses_instruction:
            system_text = f"{system_text}\n{instruction}".lstrip()
        return (Message("system", system_text), user_message) if system_text else (user_message,)

    def validate_template(self, *, needs_ids: bool, field_names: Collection[str] = ()) -> None:
        """Rejects a template that omits its input or shows a method, before any paid call."""
        if unknown := [name for name in self._field_names if name not in field_names]:
            raise InputError(f"prompt {self.name} shows '{unknown[0]}', which is not in fields")
        snippets = [Snippet("id7", "text7"), Snippet("id8", "text8")][: 1 + needs_ids]
        rendered_text = "".join(
            message.content for message in self.render_messages("query7", snippets)
        ).lower()
        if match := _RENDERED_METHOD.search(rendered_text):
            raise InputError(
                f"prompt {self.name}: '{match[1]}' is a Python method, not a field. "
                "A template has query, which is text, and each snippet's id and text"
            )
        required_values = {"query7": "the query", snippets[-1].text: "each snippet's text"}
        required_values |= {"id8": "each snippet's id"} if needs_ids else {}
        for value, description in required_values.items():
            if value not in rendered_text:
                raise InputError(f"prompt {self.name} never shows {description}")


IdScheme = Literal["stable", "hashed-position", "document", "position", "letter"]
Labeler = Callable[[Sequence[str]], tuple[str, ...]]  # from a window's documents to their IDs
_CONSONANTS = "bcdfghjklmnpqrstvwxz"  # so that an ID is neither a word nor a number
_MIN_ID_LENGTH = 3


def create_labeler(scheme: IdScheme, documents: Sequence[str]) -> Labeler:
    if scheme == "position":
        return lambda window: _create_position_ids(len(window))
    if scheme == "letter":
        return lambda window: tuple(chr(ord("A") + index) for index in range(len(window)))
    if scheme == "hashed-position":
        positions = _create_position_ids(len(documents))
        hashes = map(create_stable_ids(positions).__getitem__, positions)
        labels = dict(zip(documents, hashes, strict=True))
    elif scheme == "stable":
        labels = create_stable_ids(documents)
    else:
        labels = _create_document_labels(documents)
    return lambda window: tuple(map(labels.__getitem__, window))


def create_stable_ids(documents: Sequence[str]) -> dict[str, str]:
    """Hashes each document ID, so that the result does not reveal its rank. On a collision, the
    ID that sorts later gets one more letter.
    """
    document_by_label: dict[str, str] = {}
    for document in sorted(documents):
        length = _MIN_ID_LENGTH
        while (label := _hash_document_id(document, length)) in document_by_label:
            length += 1
        document_by_label[label] = document
    return {document: label for label, document in document_by_label.items()}


@lru_cache(maxsize=2**14)  # about 4 MB, which a service with ever new ids soon fills
def _hash_document_id(document: str, length: int) -> str:
    digest = hashlib.shake_128(document.encode()).digest(length)
    return "".join([_CONSONANTS[byte % len(_CONSONANTS)] for byte in digest])


@lru_cache(maxsize=256)
def _create_position_ids(count: int) -> tuple[str, ...]:
    return tuple(str(index) for index in range(1, count + 1))


def _create_document_labels(documents: Sequence[str]) -> dict[str, str]:
    """Uses the document IDs. One with a bracket or irregular whitespace gets a stable ID
    instead.
    """
    unsafe_ids = [
        document
        for document in documents
        if document != collapse_whitespace(document) or "[" in document or "]" in document
    ]
    return {document: document for document in documents} | {
        document: f"~{label}" for document, label in create_stable_ids(unsafe_ids).items()
    }
