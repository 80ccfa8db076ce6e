"""Seeded synthetic datasets, whose words follow Zipf's law."""

import json
from pathlib import Path

import numpy as np

_VOCABULARY_SIZE = 50_000
_SYLLABLES = [c + v for c in "bdfgklmnprstvz" for v in "aeiou"]


def write_dataset(
    directory: Path,
    query_count: int,
    document_count: int = 20_000,
    word_count: int = 60,
    depth: int = 100,
) -> Path:
    """Writes a corpus, queries, ten judgments per query, and the run `first.trec`."""
    directory.mkdir(parents=True)
    rng = np.random.default_rng(0)
    vocabulary = np.array(
        ["".join(parts) for parts in rng.choice(_SYLLABLES, (_VOCABULARY_SIZE, 3))]
    )
    weights = 1 / np.arange(10, _VOCABULARY_SIZE + 10)

    def write_records(name: str, count: int, length: int) -> None:
        with (directory / f"{name}.jsonl").open("w") as file:
            for start in range(0, count, 10_000):
                size = min(10_000, count - start), length
                texts = vocabulary[rng.choice(_VOCABULARY_SIZE, size, p=weights / weights.sum())]
                for index, text in enumerate(texts.tolist(), start):
                    print(json.dumps({"_id": str(index), "text": " ".join(text)}), file=file)

    write_records("corpus", document_count, word_count)
    write_records("queries", query_count, 6)
    with (directory / "first.trec").open("w") as run, (directory / "qrels.txt").open("w") as qrels:
        for query in range(query_count):
            document_ids = rng.choice(document_count, depth, replace=False).tolist()
            run.writelines(
                f"{query} Q0 {d} {i + 1} {depth - i} x\n" for i, d in enumerate(document_ids)
            )
            qrels.writelines(f"{query} 0 {d} {d % 4}\n" for d in document_ids[:: depth // 10])
    return directory


def write_experiment(
    directory: Path, url: str, concurrency: int, strategy: str = "sliding"
) -> Path:
    path = directory / "experiment.toml"
    path.write_text(
        f'dataset.path = "."\ncandidates.run = "first.trec"\n'
        f'[backends.server]\nmodel = "m"\nbase_url = "{url}"\nconcurrency = {concurrency}\n'
        f"price = {{ input = 0.001, output = 0.004 }}\n"
        f'[systems.llm]\nkind = "llm"\nstrategy = "{strategy}"\n'
    )
    return path
