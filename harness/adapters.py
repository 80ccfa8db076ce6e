"""Rerankers of other frameworks, as the function of a `python` system."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from harness.core import Snippet

type RankingFunction = Callable[[str, Sequence[Snippet]], list[str]]


def from_langchain(compressor: Any) -> RankingFunction:
    """Adapts a LangChain document compressor. The documents that it drops keep the baseline order.

    Args:
        compressor: A `BaseDocumentCompressor`. It must preserve each document's `metadata` or `id`.
    """
    from harness.rankers.function_output import PartialOrder

    document_class = import_module("langchain_core.documents").Document
    compress_documents = compressor.compress_documents

    def rank_with_langchain(query: str, snippets: Sequence[Snippet]) -> list[str]:
        # Many compressors return copies that have the metadata but not the `id` attribute.
        documents = [document_class(text, id=key, metadata={"id": key}) for key, text in snippets]
        return PartialOrder(
            [
                (result.metadata.get("id", result.id), result.metadata.get("relevance_score"))
                for result in compress_documents(documents, query)
            ]
        )

    return rank_with_langchain


def from_llama_index(postprocessor: Any) -> RankingFunction:
    """Adapts a LlamaIndex node postprocessor. The nodes that it drops keep the baseline order.

    Args:
        postprocessor: A `BaseNodePostprocessor`. It must preserve each node's ID.
    """
    from harness.rankers.function_output import PartialOrder

    schema = import_module("llama_index.core.schema")
    postprocess_nodes = postprocessor.postprocess_nodes

    def rank_with_llama_index(query: str, snippets: Sequence[Snippet]) -> list[str]:
        nodes = [
            schema.NodeWithScore(node=schema.TextNode(id_=key, text=text)) for key, text in snippets
        ]
        results = postprocess_nodes(nodes, query_bundle=schema.QueryBundle(query))
        return PartialOrder([(result.node.node_id, result.score) for result in results])

    return rank_with_llama_index
