"""A language model in this process, with no key and no server.

Models this small cannot write a ranking, so the reply is read from their logits: how likely each
snippet's ID is as the answer, or for one snippet, how much likelier "yes" is than "no".
"""

import threading
from functools import cached_property, partial
from pathlib import Path

from jinja2 import TemplateError

from harness._utils.hashing import hash_texts, hash_values
from harness._utils.imports import check_installed
from harness.backends.connection import CHAT_BATCH_SIZES, Connection
from harness.backends.settings import BackendSettings
from harness.backends.store import CallStore
from harness.core import InputError, Rejected, Reply, Request, Usage
from harness.inference.batch_queue import BatchQueue, InferenceJob
from harness.inference.compute import ComputePool, ComputeSettings
from harness.inference.language_model import LanguageModel, Question, load_language_model
from harness.inference.loading import ModelSpec, may_use_cuda, select_dtype
from harness.inference.model_store import read_revision, register_revision

DEFAULT_MODEL = "google/flan-t5-base"
# Calls that are batched together. An interruption loses them, so a slow device takes fewer.
_CUDA_CONCURRENCY, _DEFAULT_CONCURRENCY = 1024, 64
_ANSWER_TOKENS = 16


def connect_embedded(settings: BackendSettings, base_directory: Path) -> Connection:
    model = settings.model or DEFAULT_MODEL
    spec = settings.create_model_spec(model, base_directory)
    dtype = select_dtype(spec.device, spec.dtype) or "float32"
    concurrency = _CUDA_CONCURRENCY if may_use_cuda(spec.device) else _DEFAULT_CONCURRENCY
    concurrency = max(concurrency, spec.batch_size or 1)
    backend = EmbeddedBackend(spec, dtype, concurrency)
    # float32 is absent from the key, as in format 1.
    identity = hash_values("embedded", model, *[dtype] * (dtype != "float32"))
    return Connection(
        backend,
        settings.model_copy(update={"model": model, "concurrency": concurrency}),
        identity=identity,
        resolve_identity=lambda store: identity + backend.pin_revision(store),
        price=lambda usage: 0.0,
        batch_sizes={job: size for job, size in CHAT_BATCH_SIZES.items() if job != "write"},
        is_local=True,
        runs_alone=True,
        is_timed_alone=True,
        is_external=False,
        open_backend=lambda: check_installed("sentence_transformers", "local"),
        prepare_call=backend.load_model,
    )


class EmbeddedBackend:
    _model: LanguageModel

    def __init__(self, spec: ModelSpec, dtype: str, window_size: int) -> None:
        self._spec, self._dtype, self._window_size = spec, dtype, window_size
        self._load_lock = threading.Lock()
        self._load_error: InputError | None = None
        self._keeps_results = False  # a service without a store must not replay

    def pin_revision(self, store: CallStore) -> str:
        """Returns the suffix of the revision's store keys."""
        revision_id, suffix = register_revision(
            store, self._spec.name, read_revision(self._spec.name)
        )
        self._spec = self._spec._replace(revision=revision_id)
        self._keeps_results = bool(store.path)
        return suffix

    def load_model(self) -> None:
        """Each concurrent call runs this in a thread. A failed load is not repeated for each."""
        with self._load_lock:
            if self._load_error:
                raise InputError(str(self._load_error))
            try:
                self._model = load_language_model(
                    self._spec.name, self._spec.device, self._dtype, self._spec.revision
                )
            except InputError as error:
                self._load_error = error
                raise

    async def complete(self, request: Request) -> Reply:
        prompt, is_grade = self._format_prompt(request), request.job == "grade"
        self._check_length(prompt)
        answers = ("yes", "no") if is_grade else tuple(snippet.id for snippet in request.snippets)
        job = InferenceJob(hash_texts([prompt, *answers]), [Question(prompt, answers)], len(prompt))
        [(scores, token_count)], latency_ms = await self._queue.submit_job(job)
        return Reply(
            scores=[scores[0] - scores[1]] if is_grade else scores,
            usage=Usage(token_count),
            model=self._model.name,
            latency_ms=latency_ms,
        )

    @cached_property
    def _queue(self) -> BatchQueue:
        score_answers = partial(self._model.score_answers, batch_size=self._spec.batch_size)
        compute = ComputePool(ComputeSettings())
        return BatchQueue(
            score_answers, compute, self._window_size, keeps_results=self._keeps_results
        )

    def _format_prompt(self, request: Request) -> str:
        joined_text = "\n\n".join(message.content for message in request.messages)
        if not self._model.tokenizer.chat_template:
            return joined_text
        if "system" in self._roles and "user" in self._roles:
            return self._render_chat([tuple(message) for message in request.messages])
        if "user" in self._roles:
            return self._render_chat([("user", joined_text)])
        # A trained reranker's template takes the query and the document under their own roles.
        text = request.snippets[0].text
        system_messages = [tuple(m) for m in request.messages if m.role == "system"]
        prompt = self._render_chat([*system_messages, ("query", request.query), ("document", text)])
        if request.job != "grade" or text.strip() not in prompt:
            raise InputError(
                f"the chat template of '{self._spec.name}' ignores user messages. "
                'If it takes one query and one document, set strategy = "pointwise"'
            )
        return prompt

    @cached_property
    def _roles(self) -> set[str]:
        """The roles whose text the chat template shows. It may refuse or drop a system message."""
        messages: list[tuple[str, ...]] = [("system", "system7"), ("user", "user7")]
        try:
            prompt = self._render_chat(messages)
        except TemplateError:
            prompt = self._render_chat(messages[1:])
        return {role for role, content in messages if content in prompt}

    def _render_chat(self, messages: list[tuple[str, ...]]) -> str:
        """Thinking is off, since the answer is read from the very next token."""
        chat = [{"role": role, "content": content} for role, content in messages]
        options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
        return str(self._model.tokenizer.apply_chat_template(chat, **options))

    def _check_length(self, prompt: str) -> None:
        """Before the call is queued, so that a rejection's latency includes no other work."""
        limit = self._model.token_limit
        if 2 * len(prompt.encode()) + _ANSWER_TOKENS < limit:  # it fits under any tokenizer
            return
        if (token_count := len(self._model.tokenize_prompts([prompt])[0])) > limit - _ANSWER_TOKENS:
            raise Rejected(f"the prompt has {token_count} tokens, and the model takes {limit}")
