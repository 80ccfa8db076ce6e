"""Metric names.

The metrics follow trec_eval, whose spellings, such as `ndcg_cut.10` and `P_5`, work too. Gain is
linear, and a negative grade counts as unjudged. The ideal ranking comes from all eligible
judgments, and a judged query that a run lacks scores 0. Options go before the cut-off, as in
`nDCG(gain=exp,scope=candidates)@3`:

- `rel=2` sets the lowest relevant grade, which is 1 by default.
- `gain=exp` uses a gain of 2^grade - 1.
- `judged_only=true` removes unjudged documents first.
- `capped=true` divides by the smaller of k and the number of relevant documents.
- `scope=candidates` builds the ideal ranking from the candidates only.
"""

from collections.abc import Iterator

from docs.generator.common import format_names, format_table
from harness.metrics import FAMILIES


def iter_blocks() -> Iterator[str]:
    rows = [
        (f"`{name}`", format_names(family.aliases.split()), format_names(family.options.split()))
        for name, family in FAMILIES.items()
    ]
    yield format_table(("Metric", "Other names", "Options"), rows)
