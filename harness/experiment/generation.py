"""Generated queries: the `[query_generation]` table, the sample of documents, and the calls."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from pydantic import PositiveInt

from harness._utils.formatting import collapse_whitespace
from harness._utils.hashing import hash_texts, hash_values
from harness._utils.settings import Location, Settings
from harness.analysis.generation import describe_dropped, summarize_generation
from harness.analysis.records import GeneratedQuery, GenerationMetadata
from harness.backends.call import CallContext
from harness.backends.session import PLACEHOLDER_MODEL, BackendClient
from harness.core import InputError, Outage, Request, Snippet
from harness.data.corpus import Corpus
from harness.data.dataset import Dataset
from harness.data.eligibility.rules import Scope
from harness.data.fields import truncate_text
from harness.data.queries import MODEL_WRITTEN, QUERIES, Query, read_queries_or_log
from harness.rankers.calls import write_text
from harness.rankers.llm.prompts import Prompt
from harness.rankers.protocols import Component
from harness.rankers.ranking import CallRecord
from harness.rankers.settings import BuildContext
from harness.rankers.tokenizer import Tokenizer
from harness.statistics.descriptive import compute_mean

# Rewritten queries would invalidate an audit, the holdout split and the pairs of `--against`.
GENERATOR_CONTEXT = CallContext("generator", "queries", ignore_fresh=True)
_EXAMPLES_PER_PROMPT, _MEASURED_EXAMPLES = 5, 200
_PLACEHOLDER_WORDS = 50  # enough to find a document, and within an engine's clause limit
_COPIED_SHARE = 0.8
_MIN_COPIED_WORDS = 8  # a shorter phrase of a document, such as a name, is an ordinary query

type _Written = tuple[CallRecord, str | None]
type MapItems = Callable[
    [Component, str, Sequence[Query], Callable[[Query], Awaitable[_Written]]],
    Awaitable[list[_Written]],
]


class QueryGenerationSettings(Settings):
    """A model writes one query from the first `snippet_words` words of each sampled document.

    The query gets that document's tenant and groups. A document is never sampled if it has
    `allow_external: false`, or is eligible for no query. Every parent gets one chunk before any
    gets a second. The source document has no grade but the judge's. With a search engine, each
    run first searches for the start of each sampled document, and applies the restrictions of
    the hits. A document that the search misses has only those of the corpus file.

    A reply is dropped if it is empty, has several lines, has the words of an earlier query or of
    an example, or is a near copy. A near copy has 80% of its words in phrases of the document,
    and those make up eight words or 80% of the document.

    `--fresh` keeps the queries, so change `seed` for another sample. The result keeps them even
    if a source document is restricted later, and their ids mark them as model-written. With
    `dataset.holdout`, every query is written even under `--limit`, and only `--holdout` saves
    the held-out ones.
    """

    backend: str = ""
    """The chat backend that writes the queries. It may be omitted if there is only one."""
    queries: PositiveInt = 200
    """The number of documents to sample, with one call for each. Dropped replies are not replaced.
    A larger sample contains a smaller one, whose calls are already stored."""
    examples: Location | None = None
    """Real queries, in any format of `dataset.queries`. Each prompt shows five, for their style."""


@dataclass
class _Writer(Component):
    client: BackendClient = field()
    prompt: Prompt
    examples: list[str]

    async def write_query(self, source: Query) -> _Written:
        # Each document has its own examples, and one more example changes few prompts.
        examples = sorted(self.examples, key=lambda text: hash_texts([source.id, text]))
        snippets = (Snippet("document", source.text),)
        messages = self.prompt.render_messages(
            "", snippets, examples=examples[:_EXAMPLES_PER_PROMPT]
        )
        request = Request("", snippets, messages, "write", document_ids=(source.id,))
        return await write_text(self.client, request, GENERATOR_CONTEXT, frozenset(), "query")


class QueryGenerator:
    def __init__(
        self, settings: QueryGenerationSettings, dataset: Dataset, seed: int, limit: int | None
    ) -> None:
        """Samples the documents and reads the examples, and sends nothing.

        Args:
            settings: The `[query_generation]` table.
            dataset: The corpus, whose queries `generate_queries` sets.
            seed: The seed of the sample.
            limit: `--limit`. It samples fewer documents, except with `dataset.holdout`, whose
                sides are known only from the queries' text.
        """
        self._settings, self._dataset, self._limit = settings, dataset, limit
        sample = _sample_documents(dataset, settings.queries, seed)
        self._source_ids = sample if dataset.settings.holdout else sample[:limit]
        self._omitted_count = len(sample) - len(self._source_ids)
        dataset.counts["queries_beyond_limit"] = len(sample) - len(sample[:limit])
        self._examples = _read_examples(settings, dataset)
        self._list_sources()  # refuses ambiguous restrictions

    def list_placeholder_queries(self) -> list[Query]:
        """A query for each sampled document, which a search engine should answer with it."""
        return [
            replace(source, text=truncate_text(source.text, _PLACEHOLDER_WORDS)[0])
            for source in self._list_sources()
        ]

    def _list_sources(self) -> list[Query]:
        """Each has the id, the snippet and the scope of one sampled document. A search engine's
        hits may have added restrictions since the sample was drawn."""
        corpus, sources = self._dataset.corpus, []
        for document, scope in _derive_scopes(corpus, self._source_ids).items():
            fields = {"tenant": scope.tenant} if scope.tenant else {}
            sources.append(Query(document, self._dataset.get_snippet_text(document), scope, fields))
        with corpus.table.translate_errors():
            corpus.rules.check_derived_scopes({corpus.access[source.id] for source in sources})
        return sources

    async def generate_queries(
        self, context: BuildContext, map_items: MapItems, language: str
    ) -> GenerationMetadata:
        """Sets the dataset's queries. `language` is that of BM25, in whose terms overlap counts."""
        try:
            client = context.get_client(self._settings.backend, "write")
        except InputError as error:
            raise InputError(f"query_generation: {error}") from None
        writer = _Writer(client, Prompt.from_name("write-query"), self._examples)
        sources = self._list_sources()
        results = await map_items(writer, GENERATOR_CONTEXT.system, sources, writer.write_query)
        tokenize = Tokenizer(language, str).tokenize_text
        generation = GenerationMetadata(
            calls=[replace(call, reply="") for call, _ in results],  # a reply may be a copy
            simulated=client.connection.is_simulated,
            example_overlap=self._measure_example_overlap(tokenize),
        )
        queries = list(self._filter_replies(sources, results, generation, tokenize))
        if not queries:
            summary = summarize_generation(generation)
            if summary.error:
                raise Outage(f"query_generation: no query was written: {summary.error}")
            raise InputError(
                f"query_generation: every reply was dropped ({describe_dropped(summary)}). "
                "Use another query_generation.backend"
            )
        dataset = self._dataset
        dataset.select_queries([query.as_query() for query in queries], self._limit, context.seed)
        dataset.counts["queries_beyond_limit"] += self._omitted_count
        dataset.set_judgments({})
        selected_ids = {query.id for query in dataset.queries}
        generation.queries = [query for query in queries if query.id in selected_ids]
        return generation

    def _filter_replies(
        self,
        sources: Sequence[Query],
        results: Sequence[_Written],
        generation: GenerationMetadata,
        tokenize: Callable[[str], list[str]],
    ) -> Iterator[GeneratedQuery]:
        """Yields the queries to keep, and counts the others in `generation`."""
        split_words = Tokenizer("none", str).tokenize_text
        seen = {tuple(split_words(example)) for example in self._examples}
        for source, (call, text) in zip(sources, results, strict=True):
            if text is None:
                continue
            words, scope = split_words(text), source.scope
            # An id changes with its text, so an audit's grades never apply to another query.
            digest = hash_values(text, scope.as_json())
            if call.model == PLACEHOLDER_MODEL:  # a dry run prices the case in which all are kept
                digest = hash_values(source.id)
            elif is_near_copy(words, split_words(source.text)):
                generation.near_copy_count += 1
                continue
            elif tuple(words) in seen:
                generation.duplicate_count += 1
                continue
            else:
                seen.add(tuple(words))
            terms = set(tokenize(text))
            shared_terms = terms.intersection(tokenize(self._dataset.corpus.texts[source.id]))
            overlap = len(shared_terms) / max(1, len(terms))
            yield GeneratedQuery(
                f"{MODEL_WRITTEN}-{digest[:12]}",
                text,
                source.id,
                overlap,
                scope.tenant,
                sorted(scope.groups),
            )

    def _measure_example_overlap(self, tokenize: Callable[[str], list[str]]) -> float | None:
        """An example has no source, so it is compared with the document that has most of its
        terms."""
        examples = sorted(self._examples, key=hash_values)[:_MEASURED_EXAMPLES]
        term_sets = [set(tokenize(example)) for example in examples]
        indices_by_term: dict[str, list[int]] = {}
        for index, terms in enumerate(term_sets):
            for term in terms:
                indices_by_term.setdefault(term, []).append(index)
        best_counts = Counter[int]()
        for text in self._dataset.corpus.texts.values() if examples else ():
            shared_terms = indices_by_term.keys() & tokenize(text)
            for index, count in Counter(
                i for t in shared_terms for i in indices_by_term[t]
            ).items():
                best_counts[index] = max(best_counts[index], count)
        return compute_mean(
            best_counts[i] / max(1, len(terms)) for i, terms in enumerate(term_sets)
        )


def is_near_copy(words: Sequence[str], source_words: Sequence[str]) -> bool:
    """Whether most of `words` are in pairs that are adjacent in the source too, and they amount to
    a long phrase or to most of the source."""
    source_pairs = set(pairwise(source_words))
    starts = {index for index, pair in enumerate(pairwise(words)) if pair in source_pairs}
    copied_count = len(starts | {index + 1 for index in starts})
    min_count = min(_MIN_COPIED_WORDS, _COPIED_SHARE * len(source_words))
    return words == source_words or copied_count >= max(min_count, _COPIED_SHARE * len(words))


def _sample_documents(dataset: Dataset, size: int, seed: int) -> list[str]:
    """A seeded sample, in which a parent has a second chunk only after every parent has one."""
    documents = list(_derive_scopes(dataset.corpus, dataset.corpus.texts))
    documents.sort(key=lambda document: hash_texts([str(seed), document]))
    chunk_counts, chunk_indices = Counter[str](), {}
    for document in documents:
        chunk_indices[document] = chunk_counts[parent := dataset.get_parent(document)]
        chunk_counts[parent] += 1
    return sorted(documents, key=chunk_indices.__getitem__)[:size]


def _derive_scopes(corpus: Corpus, documents: Iterable[str]) -> dict[str, Scope]:
    """The scope of a query about each of `documents` that the writer may read."""
    scope_by_access = {
        access: scope
        for access in set(corpus.access.values())
        if access.allow_external and (scope := access.derive_scope()) is not None
    }
    scopes = {
        document: scope_by_access[corpus.access[document]]
        for document in documents
        if corpus.texts.get(document) and corpus.access[document] in scope_by_access
    }
    if not scopes:
        raise InputError(
            f"query_generation: no document of {corpus.table.name} can be sampled. Each is empty, "
            "has allow_external: false, or is eligible for no query"
        )
    return scopes


def _read_examples(settings: QueryGenerationSettings, dataset: Dataset) -> list[str]:
    if settings.examples is None:
        return []
    table = dataset.settings.create_table(settings.examples, QUERIES)
    queries = read_queries_or_log(table, dataset.settings.build_rules())
    texts = (collapse_whitespace(q.text) for q in queries if not dataset.is_held_out(q))
    return list(dict.fromkeys(texts))
