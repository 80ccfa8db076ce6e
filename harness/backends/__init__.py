"""One call to one model, and the executors, store and budgets around it."""
