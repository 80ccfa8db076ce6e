"""Terminal, Markdown and HTML views of a result. No view calls a model."""
