"""A dataset whose texts state a human grade and a model's, with a judge that reads the latter."""

import csv
import random
import re
from pathlib import Path

from harness.core import Reply, Usage
from helpers import write_lines

DEPTH = 6


class TextJudge:
    """A backend that is not simulated. `answer` maps the model grade in a text to the reply."""

    def __init__(self, answer=str, model="judge-model"):
        self.answer, self.model, self.requests = answer, model, []

    async def complete(self, request):
        self.requests.append(request)
        grade = int(re.search(r"model (\d)", request.snippets[0].text)[1])
        return Reply(self.answer(grade), usage=Usage(100, 1), model=self.model)

    @property
    def pairs(self):
        return [(request.query_id, request.document_ids[0]) for request in self.requests]


class Scenario:
    """`by-human` and `by-model` are run files that sort by each kind of grade."""

    def __init__(self, query_count=12, model_grade=None, private_ids=()):
        rng = random.Random(0)
        model_grade = model_grade or (
            lambda grade: grade if rng.random() < 0.8 else rng.randrange(4)
        )
        self.human = {
            f"q{q}": {f"q{q}d{d}": rng.randrange(4) for d in range(DEPTH)}
            for q in range(query_count)
        }
        self.model = {
            q: {d: model_grade(g) for d, g in row.items()} for q, row in self.human.items()
        }
        documents = [
            {"id": d, "text": f"page {d}x, model {grade}", "allow_external": d not in private_ids}
            for grades in self.model.values()
            for d, grade in grades.items()
        ]
        write_lines("corpus.jsonl", documents)
        write_lines("queries.jsonl", [{"id": q, "text": f"need {q}"} for q in self.human])
        self.orders = {"candidates": {q: list(grades) for q, grades in self.human.items()}}
        for name, qrels in (("by-human", self.human), ("by-model", self.model)):
            self.orders[name] = {q: sorted(g, key=g.get, reverse=True) for q, g in qrels.items()}
        for name, orders in self.orders.items():
            write_run(f"{name}.trec", orders)
        self.judge = TextJudge()

    def create_experiment(self, systems=("by-human",), dataset=None, **tables):
        experiment = {
            "metrics": ["nDCG@3"],
            "dataset": {"corpus": "corpus.jsonl", "queries": "queries.jsonl", **(dataset or {})},
            "candidates": {"run": "candidates.trec"},
            "backends": {"grader": self.judge},
            "systems": {name: {"kind": "run", "path": f"{name}.trec"} for name in systems},
            "judge": {},
        }
        return {key: table for key, table in (experiment | tables).items() if table is not None}

    def list_pool(self, systems=("by-human",)):
        orders = [self.orders[name] for name in ("candidates", *systems)]
        return {(q, d) for by_query in orders for q, order in by_query.items() for d in order[:3]}

    def fill_audit(self, path="out/audit.csv", blank_indices=()):
        """Enters the human grades, and returns the rows."""
        rows = read_rows(path)
        for index, row in enumerate(rows):
            if index not in blank_indices:
                row["grade"] = self.human[row["query_id"]][row["document_id"]]
        write_rows(path, rows)
        return rows


def write_run(path, orders):
    lines = (f"{q} Q0 {d} {i} {-i} x\n" for q, ids in orders.items() for i, d in enumerate(ids, 1))
    Path(path).write_text("".join(lines))


def write_grades(path, qrels):
    lines = (f"{q} 0 {d} {grade}\n" for q, grades in qrels.items() for d, grade in grades.items())
    Path(path).write_text("".join(lines))
    return path


def read_rows(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def write_rows(path, rows):
    with Path(path).open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
