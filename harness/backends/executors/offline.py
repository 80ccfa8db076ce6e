"""Sends nothing."""

from harness.backends.call_result import CallResult
from harness.backends.executors.protocol import CallContext
from harness.core import Request


class OfflineExecutor:
    async def execute_call(self, request: Request, context: CallContext) -> CallResult:
        return CallResult(failure="error", detail="not in the store, and --offline sends nothing")
