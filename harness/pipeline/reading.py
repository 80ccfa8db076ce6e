"""What a system reads: a document's passages and fields, and the query's instruction.

Each depends only on one query and one document, so an experiment, a service, the judge and `show`
all derive the same text.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from pathlib import Path
from string import Formatter
from typing import Any

from harness._utils.formatting import collapse_whitespace, replace_surrogates
from harness._utils.values import is_array, suggest_name
from harness.core import PASSAGE_SEPARATOR, InputError, Snippet
from harness.data.dataset import Dataset
from harness.data.fields import (
    UNLIMITED_WORDS,
    normalize_field_name,
    split_passages,
    truncate_text,
)
from harness.data.qrels import QRELS
from harness.data.queries import Query
from harness.data.readers import as_text, normalize_name
from harness.rankers.protocols import RankingInput
from harness.rankers.ranking import Ranking, are_all_tied, merge_with_fixed_positions
from harness.rankers.settings import PassageMode

type Fields = Mapping[str, Any]  # one document's, by normalized name
_GRADE_NAMES = "grade grades relevance label labels rel"


@dataclass(frozen=True)
class Reading:
    """A system's `ReadingSettings`, with the dataset's `snippet_words` as the default."""

    snippet_words: int = UNLIMITED_WORDS
    passages: PassageMode = "first"
    fields: tuple[str, ...] = ()
    instruction: str = ""

    @property
    def source_words(self) -> int:
        """The length of a document's prefix from which the passages are selected."""
        return self.snippet_words if self.passages == "first" else UNLIMITED_WORDS

    def select_passages(self, query: str, text: str) -> list[str]:
        """`text` is the document, truncated at `source_words`."""
        if self.passages == "first":
            return [text]
        passages = split_passages(text, self.snippet_words)
        if self.passages == "all" or len(passages) == 1:
            return passages
        return [_find_best_passage(query, passages)]

    def select_fields(self, fields: Fields) -> dict[str, Any]:
        """The document's values of `self.fields`, without the missing ones."""
        values = {
            name: _clean_value(fields.get(normalize_field_name(name)), self.snippet_words)
            for name in self.fields
        }
        return {name: value for name, value in values.items() if value not in ("", [])}

    def read_document(self, query: str, document: Snippet, fields: Fields) -> list[Snippet]:
        """A snippet for each passage. The first has the document's id."""
        values, passages = self.select_fields(fields), self.select_passages(query, document.text)
        later_ids = (f"{document.id}{PASSAGE_SEPARATOR}{n}" for n in range(2, len(passages) + 1))
        pairs = zip((document.id, *later_ids), passages, strict=True)
        return [Snippet(*pair).with_fields(values) for pair in pairs]

    def render_instruction(self, query_fields: Mapping[str, object]) -> str:
        """Raises InputError if `query_fields` lacks a field of the instruction."""
        if not self.instruction:
            return ""
        values = {normalize_field_name(str(name)): value for name, value in query_fields.items()}
        parts = []
        for literal, name in parse_instruction(self.instruction):
            value = name and _clean_value(
                values.get(normalize_field_name(name)), self.snippet_words
            )
            if name and value in ("", []):
                suggestion = suggest_name(name, {str(key) for key in query_fields} - {name})
                raise InputError(f"instruction needs the query field '{name}'. {suggestion}")
            parts += [literal, ", ".join(value) if isinstance(value, list) else as_text(value)]
        return "".join(parts).strip()

    def list_unknown_fields(self, documents: Collection[Fields]) -> list[str]:
        keys = {name: normalize_field_name(name) for name in self.fields}
        return [n for n, key in keys.items() if not any(key in fields for fields in documents)]

    def validate_fields(self, documents: Collection[Fields]) -> None:
        """Raises InputError for a name in `fields` that none of `documents` has."""
        if names := self.list_unknown_fields(documents):
            suggestion = suggest_name(names[0], sorted({key for row in documents for key in row}))
            raise InputError(f"fields: no document has the field '{names[0]}'. {suggestion}")


def parse_instruction(template: str) -> list[tuple[str, str]]:
    """Returns each literal part with the name of the query field after it, which may be empty."""
    try:
        parts = list(Formatter().parse(template))
        if any(name == "" or spec or conversion for _, name, spec, conversion in parts):
            raise ValueError
    except ValueError:
        raise InputError(
            "instruction: braces must enclose the name of a query field. Write {{ and }} for "
            "literal braces"
        ) from None
    return [(literal, name or "") for literal, name, _, _ in parts]


def is_grade_field(name: str, dataset: Dataset) -> bool:
    """In a corpus file that also holds the judgments, any spelling of their column is one."""
    source = dataset.corpus.table.source
    is_shared = any(
        table.source is source or (isinstance(source, Path) and str(table.source) == str(source))
        for table in dataset.qrels
    )
    names = f"{_GRADE_NAMES} {QRELS.columns['grade'] * is_shared}".split()
    names.append(dataset.settings.columns.get("grade", ""))
    return normalize_field_name(name).rpartition(".")[2] in map(normalize_name, names)


def _clean_value(value: Any, word_limit: int) -> Any:
    """A number is unchanged. Any other value becomes one line, or a list of lines, within
    `word_limit`, so that it can neither forge a line of the prompt nor fill it."""
    if isinstance(value, list | tuple) or (is_array(value) and value.ndim):
        items = [_clean_text(item, word_limit) for item in value[:word_limit]]
        totals = accumulate(len(item.split()) for item in items)
        return [i for i, total in zip(items, totals, strict=True) if i and total <= word_limit]
    text = _clean_text(value, word_limit)
    return value if text and isinstance(value, int | float) else text


def _clean_text(value: object, word_limit: int) -> str:
    return replace_surrogates(truncate_text(as_text(value), word_limit)[0])


@cache
def _get_tokenizer() -> Callable[[str], list[str]]:
    from harness.rankers.tokenizer import Tokenizer

    return Tokenizer("english", str).tokenize_text


def _find_best_passage(query: str, passages: Sequence[str]) -> str:
    """BM25 with `passages` as the corpus, since a service has no other. The first wins a tie."""
    from harness.rankers.bm25 import Bm25Options, compute_damping, compute_idf

    tokenize, options = _get_tokenizer(), Bm25Options()
    query_counts, term_lists = Counter(tokenize(query)), list(map(tokenize, passages))
    # A few passages have few matches, for which numpy's fixed cost is too high.
    matches = [list(filter(query_counts.__contains__, terms)) for terms in term_lists]
    mean_length, scores = sum(map(len, term_lists)) / len(passages), [0.0] * len(passages)
    for term, repeat_count in query_counts.items():
        indices = [index for index, terms in enumerate(matches) if term in terms]
        weight = repeat_count * compute_idf(len(indices), len(passages))
        for index in indices:
            damping = compute_damping(options, len(term_lists[index]), mean_length)
            frequency = matches[index].count(term)
            scores[index] += weight * frequency / (frequency + damping)
    return passages[scores.index(max(scores))]


def expand_passages(ranking_input: RankingInput, readable_ids: Collection[str]) -> RankingInput:
    """Returns the input in which each passage of the documents `readable_ids` is a snippet."""
    snippets, private_ids = [], set(ranking_input.private_ids)
    for first in ranking_input.snippets:
        later = ranking_input.later_passages.get(first.id, ()) if first.id in readable_ids else ()
        snippets += [first, *later]
        if first.id in private_ids:
            private_ids.update(passage.id for passage in later)
    if len(dict(snippets)) < len(snippets):
        raise InputError(f"passages 'all' needs document ids without '{PASSAGE_SEPARATOR}'")
    return replace(
        ranking_input, snippets=snippets, private_ids=frozenset(private_ids), later_passages={}
    )


def merge_passages(
    ranking: Ranking, ranking_input: RankingInput, readable_ids: Collection[str]
) -> Ranking:
    """Converts a ranking of passages to one of documents, by each document's best score (MaxP)."""
    parent_ids = {p.id: d for d, later in ranking_input.later_passages.items() for p in later}
    documents = [parent_ids.get(passage_id, passage_id) for passage_id in ranking.order]
    scores: dict[str, float] = {}
    for document, score in zip(documents, ranking.scores or (), strict=False):
        if score is not None:
            scores[document] = max(score, scores.get(document, score))
    # After a fallback, a passage without a score has only kept its position, as its document does.
    ranked_ids = (
        sorted(scores, key=lambda document: -scores[document])
        if ranking.fell_back
        else [document for document in dict.fromkeys(documents) if document in readable_ids]
    )
    order = merge_with_fixed_positions(ranking_input.ids, ranked_ids)
    if count := ranking.returned_count:
        ranking.returned_count = max(map(order.index, set(documents[:count]) & {*ranked_ids})) + 1
    ranking.set_order(order, scores)
    ranking.is_tied = len(scores) == len(readable_ids) and are_all_tied(scores.values())
    return ranking


@dataclass(frozen=True)
class CombinedReading:
    """All that any of several systems reads, which is what a grader must see."""

    readings: Collection[Reading]

    def read_document(
        self, dataset: Dataset, query: Query, document: str
    ) -> tuple[list[str], dict[str, Any]]:
        """Returns the passages, except those that another one contains, and the fields."""
        passages: dict[str, None] = {}
        for reading in self.readings:
            [source] = dataset.get_snippets(query, [document], reading.source_words)
            passages |= dict.fromkeys(reading.select_passages(query.text, source.text))
        widest = Reading(max(r.snippet_words for r in self.readings), fields=self.fields)
        return (
            [p for p in passages if not any(len(p) < len(o) and p in o for o in passages)],
            widest.select_fields(dataset.corpus.fields.get(document, {})),
        )

    def render_instruction(self, query_fields: Mapping[str, object]) -> str:
        texts = dict.fromkeys(reading.render_instruction(query_fields) for reading in self.readings)
        return collapse_whitespace(" ".join(texts))

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for reading in self.readings for name in reading.fields))


def combine_readings(snippet_words: int, readings: Iterable[Reading]) -> CombinedReading:
    """It includes the dataset's own snippet, of `snippet_words` words."""
    return CombinedReading(dict.fromkeys([Reading(snippet_words), *readings]))
