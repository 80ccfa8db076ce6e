"""Reads a corpus, indexes it and searches it, with bm25s alone."""

import json
import sys
from pathlib import Path

import bm25s
import Stemmer


def tokenize_file(name: str) -> object:
    with Path(sys.argv[1], name).open() as file:
        texts = [json.loads(line)["text"] for line in file]
    stemmer = Stemmer.Stemmer("english")
    return bm25s.tokenize(texts, stopwords="en", stemmer=stemmer, show_progress=False)


index = bm25s.BM25(method="lucene", k1=0.9, b=0.4)
index.index(tokenize_file("corpus.jsonl"), show_progress=False)
index.retrieve(tokenize_file("queries.jsonl"), k=100, show_progress=False)
