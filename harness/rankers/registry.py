"""Each kind of system and each retriever, with its settings class, which also builds it.

A module is imported only when an experiment names it.
"""

import pkgutil
from collections.abc import Mapping

from harness._utils.values import suggest_name
from harness.rankers.settings import NodeSettings

SYSTEM_KINDS = {
    "bm25": "bm25:Bm25Settings",
    "two-tower": "two_tower:TwoTowerSettings",
    "cross-encoder": "cross_encoder:CrossEncoderSettings",
    "llm": "llm.settings:LlmSettings",
    "rerank-api": "rerank_api:RerankApiSettings",
    "signals": "signals:SignalsSettings",
    "filter": "filter:FilterSettings",
    "popularity": "retrieval.popularity:PopularitySettings",
    "matrix-factorization": "retrieval.factorization:FactorizationSettings",
    "lambdamart": "learned.training:LambdaMartSettings",
    "ranknet": "learned.training:RankNetSettings",
    "dcn": "learned.training:DcnSettings",
    "run": "retrieval.run_file:RunSettings",
    "search": "retrieval.search:SearchSettings",
    "python": "function:PythonSettings",
}
RETRIEVERS = {
    "bm25": "retrieval.first_stage:FirstStageSettings",
    "two-tower": "retrieval.first_stage:FirstStageSettings",
    "hybrid": "retrieval.first_stage:FirstStageSettings",
    "popularity": "retrieval.first_stage:FirstStageSettings",
    "matrix-factorization": "retrieval.factorization:FactorizationCandidatesSettings",
    "opensearch": "retrieval.search:SearchCandidatesSettings",
    "elasticsearch": "retrieval.search:SearchCandidatesSettings",
}
FEED_KINDS = "popularity", "matrix-factorization"


def load_settings_class(registry: Mapping[str, str], key: str, name: object) -> type[NodeSettings]:
    """`key` is the setting whose value is `name`. Raises ValueError for an unknown name."""
    if not isinstance(name, str) or name not in registry:
        raise ValueError(f"unknown {key} '{name}'. {suggest_name(str(name), registry, FEED_KINDS)}")
    settings_class: type[NodeSettings] = pkgutil.resolve_name(f"{__package__}.{registry[name]}")
    return settings_class
