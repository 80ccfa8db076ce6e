"""Reads the log probabilities of given answers from a local language model."""

import inspect
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from harness._utils.imports import import_optional
from harness.inference.batching import run_in_batches
from harness.inference.loading import (
    get_placement,
    guard_model_loading,
    select_device,
    upcast_output_layer,
)

type _Tokens = tuple[int, ...]
_DEFAULT_TOKEN_LIMIT = 4096  # where a model states none; attention's memory grows with the square


class Question(NamedTuple):
    prompt: str  # with the chat template applied
    answers: tuple[str, ...]


class AnswerScores(NamedTuple):
    log_probabilities: list[float]  # of each answer
    prompt_token_count: int


class LanguageModel:
    def __init__(self, tokenizer: Any, model: Any, name: str) -> None:
        self.tokenizer, self._model, self.placement = tokenizer, model, get_placement(model)
        self.name = self.placement.format_model_name(name)
        text_config = model.config.get_text_config()  # a multimodal model nests it
        self.token_limit = getattr(text_config, "max_position_embeddings", _DEFAULT_TOKEN_LIMIT)
        # Left padding would shift the positions of a decoder that does not take them as input.
        self._takes_positions = "position_ids" in inspect.signature(model.forward).parameters
        self._can_pad = self._takes_positions or model.config.is_encoder_decoder

    def tokenize_prompts(self, prompts: list[str]) -> list[list[int]]:
        token_ids: list[list[int]] = self.tokenizer(
            prompts,
            add_special_tokens=not self.tokenizer.chat_template,  # a template writes its own
            return_attention_mask=False,
            verbose=False,
        )["input_ids"]
        return token_ids

    def score_answers(
        self, questions: Sequence[Question], batch_size: int | None = None
    ) -> list[AnswerScores]:
        if not questions:
            return []
        prompts = self.tokenize_prompts([question.prompt for question in questions])
        encode_answer = cache(lambda a: tuple(self.tokenizer.encode(a, add_special_tokens=False)))
        answers = [list(map(encode_answer, question.answers)) for question in questions]
        width = max(map(len, answers))

        def score_batch(indices: list[int]) -> Any:
            with import_optional("torch", "local").inference_mode():
                batch = [prompts[i] for i in indices], [answers[i] for i in indices]
                return self._score_batch(*batch, width)

        lengths, batch_size = list(map(len, prompts)), batch_size if self._can_pad else 1
        rows = run_in_batches(score_batch, range(len(prompts)), lengths, self.placement, batch_size)
        return [
            AnswerScores(row[: len(question.answers)], length)
            for row, question, length in zip(rows.tolist(), questions, lengths, strict=True)
        ]

    def _score_batch(
        self, prompts: list[list[int]], answers: list[list[_Tokens]], width: int
    ) -> Any:
        """Runs a forward pass for each distinct prefix of an answer: one for one-token answers."""
        torch, model = import_optional("torch", "local"), self._model
        targets: dict[_Tokens, list[tuple[int, int, int]]] = {}  # by prefix: row, column, token
        for row, row_answers in enumerate(answers):
            for column, answer in enumerate(row_answers):
                for index, token in enumerate(answer):
                    targets.setdefault(answer[:index], []).append((row, column, token))
        if model.config.is_encoder_decoder:
            token_ids, mask = self._pad_sequences(prompts, is_left_padded=False)
            states = model.get_encoder()(token_ids, attention_mask=mask).last_hidden_state
            predict_next = partial(self._run_seq2seq_decoder, states, mask)
        else:
            predict_next = partial(self._run_causal_decoder, prompts)
        scores = torch.zeros(len(prompts), width, device=model.device)
        for prefix, entries in targets.items():
            rows, columns, tokens = np.array(entries).T
            distinct_rows, logit_rows = np.unique(rows, return_inverse=True)
            logits = predict_next(distinct_rows, prefix)[:, -1]
            scores[rows, columns] += logits.float().log_softmax(-1)[logit_rows, tokens]
        return scores

    def _run_seq2seq_decoder(self, states: Any, mask: Any, rows: Any, prefix: _Tokens) -> Any:
        start = [self._model.config.decoder_start_token_id, *prefix]
        return self._model(
            encoder_outputs=(states[rows],),
            attention_mask=mask[rows],
            decoder_input_ids=mask.new_tensor([start] * len(rows)),
            use_cache=False,
        ).logits

    def _run_causal_decoder(self, prompts: list[list[int]], rows: Any, prefix: _Tokens) -> Any:
        """Padded on the left, so that the last position is each prompt's own last token."""
        sequences = [[*prompts[row], *prefix] for row in rows]
        token_ids, mask = self._pad_sequences(sequences, is_left_padded=True)
        options = {"attention_mask": mask, "logits_to_keep": 1, "use_cache": False}
        if self._takes_positions:
            options["position_ids"] = (mask.cumsum(dim=1) - 1).clamp(min=0)
        return self._model(token_ids, **options).logits

    def _pad_sequences(self, sequences: list[list[int]], *, is_left_padded: bool) -> Any:
        """The token ids and the mask. Many decoders have no pad token, and any id will do."""
        padded = np.zeros((2, len(sequences), max(map(len, sequences))), np.int64)
        for row, sequence in enumerate(sequences):
            columns = slice(-len(sequence), None) if is_left_padded else slice(len(sequence))
            padded[0, row, columns], padded[1, row, columns] = sequence, 1
        return import_optional("torch", "local").from_numpy(padded).to(self._model.device)


def _fuse_activations(model: Any) -> None:
    """transformers computes T5's and GPT-2's GELU in eight tensor operations, which take a tenth
    of a forward pass on a CPU. torch computes the same formula in one."""
    unfused_class = import_optional("transformers.activations", "local").NewGELUActivation
    for name, module in list(model.named_modules()):
        if type(module) is unfused_class:
            model.set_submodule(name, import_optional("torch", "local").nn.GELU("tanh"))


@cache
def load_language_model(
    name: str, device: str | None, dtype: str, revision: str | None = None
) -> LanguageModel:
    transformers, device = import_optional("transformers", "local"), select_device(device)
    transformers.logging.disable_progress_bar()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # advice for a model's publisher, not its user
    try:
        with guard_model_loading(name):
            config = transformers.AutoConfig.from_pretrained(name, revision=revision)
            class_name = (
                "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
            )
            model = getattr(transformers, class_name).from_pretrained(
                name, dtype=dtype, revision=revision
            )
            _fuse_activations(model)
            upcast_output_layer(model.to(device).eval().get_output_embeddings())
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision)
            if not Path(name).is_dir():  # the hub cache keeps each file in snapshots/<commit hash>/
                path = transformers.utils.cached_file(
                    name, "config.json", revision=revision, local_files_only=True
                )
                name = f"{name}@{Path(path).parent.name[:8]}"
    finally:
        transformers.logging.set_verbosity(verbosity)
    language_model = LanguageModel(tokenizer, model, name)
    language_model.score_answers([Question("warm-up", ("yes",))])  # the first pass is slow
    return language_model
