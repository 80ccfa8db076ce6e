"""Every way to order a query's snippets, behind one interface."""
