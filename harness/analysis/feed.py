"""What only a feed has: catalog coverage, diversity, and slices by new and known items."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import combinations

from harness.analysis.fields import Size, SummaryModel
from harness.analysis.records import FeedMetadata, Run, rescore_records
from harness.analysis.slices import SliceSummary, summarize_slice
from harness.data.dataset import Dataset
from harness.data.readers import as_text
from harness.statistics.descriptive import compute_mean

# Scripts that are written without spaces count by character.
_WORD = r"(?V1)[\p{Han}\p{Hiragana}\p{Katakana}]|[\w--[\p{Han}]]+"
_CATEGORY = r"""[^\s,;|\[\]'"]+(?: [^\s,;|\[\]'"]+)*"""


class FeedSummary(SummaryModel):
    split_time: str
    """The time that separates the history from the judgments."""
    catalog_size: Size
    """The number of items that are available at `split_time`."""
    new_items: Size
    """Items without an interaction before `split_time`."""
    private_users: Size
    """Users with `allow_external: false`."""


def describe_feed(dataset: Dataset) -> FeedMetadata | None:
    if not (feed := dataset.feed):
        return None
    from harness.data.timestamps import format_timestamp  # pandas

    known_ids = set(feed.history.item_ids)
    item_ids = {
        *dataset.corpus.texts,
        *(d for grades in dataset.judgments.values() for d in grades),
    }
    return FeedMetadata(
        split_time=format_timestamp(feed.split_time),
        catalog_size=len(dataset.corpus.texts),
        new_item_ids=sorted(item_ids - known_ids),
        private_user_count=sum(query.is_private for query in dataset.queries),
    )


def summarize_feed(feed: FeedMetadata) -> FeedSummary:
    return FeedSummary(
        split_time=feed.split_time,
        catalog_size=feed.catalog_size,
        new_items=len(feed.new_item_ids),
        private_users=feed.private_user_count,
    )


def compute_diversity(dataset: Dataset, item_ids: Sequence[str]) -> float | None:
    """Returns the mean Jaccard distance over pairs of items, or None without a pair.

    An item is the set of values of its `diversity_field`, or else of the words of its snippet.
    One that has none is omitted.
    """
    if field := dataset.settings.diversity_field:
        term_sets = [
            _split_terms(_CATEGORY, as_text(dataset.get_field(d, field))) for d in item_ids
        ]
    else:
        term_sets = [_split_terms(_WORD, dataset.get_snippet_text(d)) for d in item_ids]
    pairs = combinations(filter(None, term_sets), 2)
    return compute_mean(1 - len(first & second) / len(first | second) for first, second in pairs)


@lru_cache(maxsize=10_000)
def _split_terms(pattern: str, text: str) -> frozenset[str]:
    import regex

    return frozenset(regex.findall(pattern, text.casefold()))


def measure_exposure(name: str, run: Run) -> tuple[float | None, float | None, float | None]:
    """The coverage, the diversity and the share of new items in the system's top k."""
    assert run.feed
    entries, new_ids = [record.entries[name] for record in run.records], set(run.feed.new_item_ids)
    shown_ids = [item for entry in entries for item in entry.final_order[: run.k]]
    return (
        len(set(shown_ids)) / run.feed.catalog_size if shown_ids else None,
        compute_mean(entry.diversity for entry in entries if entry.diversity is not None),
        compute_mean(float(item in new_ids) for item in shown_ids),
    )


def summarize_item_slices(system_names: Collection[str], run: Run) -> dict[str, SliceSummary]:
    """The headline metric when only known, or only new, items are relevant.

    Each slice has the users who interacted with such an item.
    """
    assert run.feed
    new_ids, headline, slices = set(run.feed.new_item_ids), run.headline, {}
    for label, is_new in (("known", False), ("new", True)):
        records = [
            replace(record, grades=grades)
            for record in run.records
            if (grades := {d: g for d, g in record.grades.items() if (d in new_ids) == is_new})
        ]
        if records:
            slices[label] = summarize_slice(
                rescore_records(records, [headline]), system_names, run.baseline, headline.name
            )
    return slices
