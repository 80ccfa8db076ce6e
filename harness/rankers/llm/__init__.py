"""The LLM reranker: prompts, IDs, reading replies, strategies, and their one driver."""
