"""Local models with a few random weights, loaded and run by the real libraries."""

import hashlib
import itertools
import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import harness
from harness.core import InputError
from harness.inference import batch_queue
from harness.inference.cross_encoding import find_relevant_class

pytestmark = pytest.mark.requires("sentence_transformers")
WORDS = ["red", "green", "blue", "cat", "dog", "ask", "doc", "yes"]
MAX_TOKENS = 16
QUERY = "red cat"
TEXTS = ["red cat", "red dog blue", "red green green cat", "red blue"]


@pytest.fixture
def save_model(tmp_path):
    import sentence_transformers
    import torch
    import transformers

    def save_tiny_model(
        architecture="BertModel", *, prompts=None, bias=None, default_prompt=None, seed=0, **config
    ):
        directory = str(tmp_path / "model")
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "##s", *WORDS]
        vocab = {token: index for index, token in enumerate(tokens)}
        tokenizer = transformers.BertTokenizer(vocab=vocab, model_max_length=MAX_TOKENS)
        tokenizer.save_pretrained(directory)
        torch.manual_seed(seed)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": MAX_TOKENS}
        config |= {"num_hidden_layers": 1, "num_attention_heads": 1, "initializer_range": 0.5}
        model_class = getattr(transformers, architecture)
        model = model_class(transformers.BertConfig(vocab_size=len(vocab), **sizes, **config))
        if bias:
            model.classifier.bias.data += torch.tensor(bias)
        model.save_pretrained(directory)
        if prompts is not None:
            sentence_transformers.SentenceTransformer(
                directory, prompts=prompts, default_prompt_name=default_prompt
            ).save(directory, create_model_card=False)
        return directory

    return save_tiny_model


def run_system(kind, model, texts=TEXTS, snippet_words=300, query=QUERY, out=None, **settings):
    dataset = {
        "corpus": [{"id": str(index), "text": text} for index, text in enumerate(texts)],
        "queries": [{"id": "q", "text": query}],
        "qrels": [{"qid": "q", "docno": "0", "grade": 1}],
        "snippet_words": snippet_words,
    }
    systems = {"local": {"kind": kind, "model": model, **settings}}
    return harness.run({"dataset": dataset, "systems": systems}, store="store.sqlite", out=out)


def get_scores(result):
    scores = result.records[0].entries["local"].ranking.get_scores_by_id()
    return [scores[str(index)] for index in range(len(scores))]


def get_truncation(result):
    return result.summary["systems"]["local"]["truncation"]


@pytest.mark.parametrize(
    ("kind", "architecture", "settings", "expected_words"),
    [
        # "cats" is two tokens. [CLS], [SEP], a prefix and a paired query count against the limit.
        ("two-tower", "BertModel", {}, 7),
        ("two-tower", "BertModel", {"scope": "corpus"}, 7),
        ("two-tower", "BertModel", {"document_prefix": "doc doc "}, 6),
        ("cross-encoder", "BertForSequenceClassification", {}, 6),
    ],
)
def test_truncation_is_reported(kind, architecture, settings, expected_words, save_model):
    model = save_model(architecture)
    texts = ["red cat", "red " + "cats " * 20, "red " * 11, "red " * 30]
    expected = {
        "truncated_count": 2,
        "snippet_count": 4,
        "max_tokens": MAX_TOKENS,
        "snippet_words": expected_words,
    }
    for _ in ("computed", "stored"):
        result = run_system(kind, model, texts, **settings)
        assert get_truncation(result) == expected
        assert f"snippet_words = {expected_words}" in " ".join(result.summary["notes"])
    for extra_words in (0, 1):
        result = run_system(kind, model, texts, expected_words + extra_words, **settings)
        assert get_truncation(result)["truncated_count"] == extra_words


def test_query_over_token_limit_has_no_snippet_words_value(save_model):
    model = save_model("BertForSequenceClassification")
    result = run_system("cross-encoder", model, query="red " * 20)
    assert get_truncation(result)["snippet_words"] == 0
    assert "no snippet_words" in " ".join(result.summary["notes"])


@pytest.mark.parametrize(
    ("prompts", "default_prompt", "settings", "expected_prefixes"),
    [
        ({"query": "ask ", "document": "doc "}, None, {}, ("ask ", "doc ")),
        ({"query": "ask ", "passage": "doc "}, None, {}, ("ask ", "doc ")),
        ({"query": "ask "}, "query", {}, ("ask ", "")),
        ({"search": "ask "}, "search", {}, ("ask ", "ask ")),
        ({"query": "ask ", "document": "doc "}, None, {"query_prefix": "dog "}, ("dog ", "doc ")),
    ],
)
def test_declared_prompts_are_applied(
    prompts, default_prompt, settings, expected_prefixes, save_model
):
    import sentence_transformers

    directory = save_model(prompts=prompts, default_prompt=default_prompt)
    inputs = [expected_prefixes[0] + QUERY, *(expected_prefixes[1] + text for text in TEXTS)]
    model = sentence_transformers.SentenceTransformer(directory)
    query, *documents = model.encode(inputs, prompt="", normalize_embeddings=True)
    actual = get_scores(run_system("two-tower", directory, **settings))
    assert actual == pytest.approx(np.array(documents) @ query, abs=1e-5)


@pytest.mark.parametrize("prompts", [{}, {"document": "doc "}])
def test_vector_key_changes_only_with_declared_prompts(prompts, save_model):
    model = save_model(prompts=prompts)
    run_system("two-tower", model)
    keys_without_prompt = {hashlib.sha256(f"{model}\n\n{t}".encode()).digest() for t in TEXTS}
    with closing(sqlite3.connect("store.sqlite")) as connection:
        keys = {key for (key,) in connection.execute("SELECT key FROM vectors")}
    assert keys & keys_without_prompt == (set() if prompts else keys_without_prompt)


@pytest.mark.parametrize(
    ("labels", "bias", "relevant_class"),
    [
        (["LABEL_0"], [22.0], 0),
        (["LABEL_0", "LABEL_1"], [-20.0, 20.0], 1),
        (["relevant", "irrelevant"], None, 0),
        (["contradiction", "entailment", "neutral"], None, 1),
    ],
)
def test_cross_encoder_orders_by_relevant_class(labels, bias, relevant_class, save_model):
    import transformers

    architecture = "BertForSequenceClassification"
    directory = save_model(architecture, bias=bias, id2label=dict(enumerate(labels)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    inputs = tokenizer([QUERY] * len(TEXTS), TEXTS, padding=True, return_tensors="pt")
    model = getattr(transformers, architecture).from_pretrained(directory)
    expected = logits = model(**inputs).logits.detach().double()
    if len(labels) > 1:
        other_logits = logits[:, [i for i in range(len(labels)) if i != relevant_class]]
        expected = logits[:, relevant_class] - other_logits.logsumexp(dim=1)
    actual = get_scores(run_system("cross-encoder", directory))
    assert actual == pytest.approx(expected.flatten().tolist(), abs=1e-4)
    assert len(set(actual)) == len(TEXTS)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["duplicate", "not_duplicate"], 0),
        (["Exact", "Substitute", "Complement", "Irrelevant"], 0),
        (["0", "1", "2", "3"], 3),
        (["sports", "politics"], None),
    ],
)
def test_find_relevant_class(labels, expected):
    assert find_relevant_class(labels) == expected


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("cross-encoder", {}, "no trained scoring head"),
        ("cross-encoder", {"prompts": {}}, "no trained scoring head"),
        ("cross-encoder", {"architecture": "BertForMaskedLM"}, "no trained scoring head"),
        (
            "cross-encoder",
            {"architecture": "BertForSequenceClassification", "id2label": {0: "cat", 1: "dog"}},
            "id2label",
        ),
        ("two-tower", {"architecture": "BertForSequenceClassification"}, "not an embedding model"),
    ],
)
def test_model_of_wrong_kind_is_an_input_error(kind, options, message, save_model):
    with pytest.raises(InputError, match=message):
        run_system(kind, save_model(**options))


@pytest.mark.parametrize("scope", ["candidates", "corpus"])
@pytest.mark.parametrize("similarity", ["dot", "euclidean", "manhattan"])
def test_two_tower_uses_the_declared_similarity(similarity, scope, save_model):
    import sentence_transformers

    directory = save_model(prompts={})
    run_system("two-tower", directory)  # stores unit vectors, which must not be reused
    model = sentence_transformers.SentenceTransformer(directory, similarity_fn_name=similarity)
    model.save(directory, create_model_card=False)
    expected = model.similarity(model.encode(QUERY), model.encode(TEXTS))[0].tolist()
    actual = get_scores(run_system("two-tower", directory, scope=scope))
    assert actual == pytest.approx(expected, abs=1e-4)


def save_decoder_tokenizer(directory, **options):
    """Its ids are 0 for `<pad>`, 1 for `<eos>` and 2 for `<unk>`, and each pair ends in `<eos>`."""
    import tokenizers
    import transformers

    tokens = ["<pad>", "<eos>", "<unk>", "no", *WORDS]
    vocab = {token: index for index, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "$A", "$A $B <eos>", [("<eos>", 1)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", unk_token="<unk>", **options
    )
    tokenizer.save_pretrained(directory)
    return tokenizer


@pytest.mark.parametrize("config_pad_id", [None, 0, 1, 2])
@pytest.mark.parametrize(
    ("pad_token", "padding_side"),
    [(None, "right"), ("<pad>", "right"), ("<pad>", "left"), ("<eos>", "right")],
)
def test_decoder_cross_encoder_scores_each_pair_as_if_alone(
    config_pad_id, pad_token, padding_side, tmp_path
):
    import torch
    import transformers

    tokenizer = save_decoder_tokenizer(tmp_path, pad_token=pad_token, padding_side=padding_side)
    torch.manual_seed(0)
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "vocab_size": len(tokenizer), "num_labels": 1}
    config = transformers.GPT2Config(pad_token_id=config_pad_id, initializer_range=0.5, **sizes)
    model = transformers.GPT2ForSequenceClassification(config).eval()
    model.save_pretrained(tmp_path)
    inputs = [tokenizer(QUERY, text, return_tensors="pt")["input_ids"] for text in TEXTS]
    expected = [model(token_ids).logits.item() for token_ids in inputs]
    actual = get_scores(run_system("cross-encoder", str(tmp_path)))
    assert actual == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "system_branch", ["{{ raise_exception('System role not supported') }}", ""]
)
def test_embedded_gemma_has_its_real_limit_and_gets_the_system_text(system_branch, tmp_path):
    import transformers

    template = (
        f"{{% for m in messages %}}{{% if m.role == 'system' %}}{system_branch}"
        "{% else %}{{ m.content }}{% endif %}{% endfor %}"
    )
    tokenizer = save_decoder_tokenizer(tmp_path, chat_template=template)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 1}
    text_sizes = {"num_key_value_heads": 1, "head_dim": 8, "max_position_embeddings": 64}
    config = transformers.Gemma3Config(
        text_config=sizes | text_sizes | {"vocab_size": len(tokenizer)},
        vision_config=sizes | {"image_size": 4, "patch_size": 2},
        mm_tokens_per_image=4,
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path)
    (tmp_path / "own.j2").write_text(
        "{% block system %}ask ask ask{% endblock %}{{ query }} {{ snippets[0].text }}"
    )
    backend = {"api": "embedded", "model": str(tmp_path)}
    options = {"strategy": "pointwise", "prompt": "own.j2"}
    calls = harness.rerank(QUERY, ["dog", "dog " * 100], backend, **options).calls
    assert (calls[0].outcome, calls[0].usage.input) == ("valid", 3 + 2 + 1)
    assert "the model takes 64" in calls[1].reason


ARCHITECTURE_BY_KIND = {
    "cross-encoder": "BertForSequenceClassification",
    "two-tower": "BertModel",
    "llm": "BertLMHeadModel",
}
QUERY_COUNT, DOCUMENT_COUNT = 12, 10


def create_experiment(kind, model, **settings):
    texts = [" ".join(words) for words in itertools.product(WORDS[:4], repeat=2)]
    system = {"strategy": "pointwise", "prompt": "own.j2"} if kind == "llm" else {"model": model}
    Path("own.j2").write_text("{{ query }} {{ snippets[0].text }}")
    return {
        "dataset": {
            "corpus": [{"id": f"d{i}", "text": f"doc {texts[i]}"} for i in range(DOCUMENT_COUNT)],
            "queries": [{"id": f"q{i}", "text": f"doc {texts[i]}"} for i in range(QUERY_COUNT)],
            "qrels": [{"qid": f"q{i}", "docno": "d0", "grade": 1} for i in range(QUERY_COUNT)],
        },
        "backends": {"local": {"api": "embedded", "model": model}} if kind == "llm" else {},
        "systems": {"local": {"kind": kind, **system, **settings}},
    }


def run_experiment(experiment, **options):
    """Returns the scores and the latency of each query, by system."""
    result = harness.run(experiment, store=".harness/calls.sqlite", **options)
    assert result.complete
    return {
        name: [(r.entries[name].ranking.scores, r.entries[name].latency_ms) for r in result.records]
        for name in result.summary["systems"]
        if name.startswith("local")
    }


def list_scores(experiment, **options):
    return [list(scores) for scores, _ in run_experiment(experiment, **options)["local"]]


@pytest.fixture
def computed_inputs(monkeypatch):
    """The inputs that queues pass to a model. Simulated time is 5 ms a pass and 1 ms an input."""
    computed = []

    def measure_call(function, inputs):
        computed.extend(inputs)
        return function(inputs), 5.0 + len(inputs)

    monkeypatch.setattr(batch_queue, "measure_call", measure_call)
    return computed


def test_rerun_imports_no_torch_and_reports_the_same(save_model, tmp_path):
    cross_encoder = Path(save_model("BertForSequenceClassification")).rename(tmp_path / "cross")
    experiment = create_experiment("cross-encoder", str(cross_encoder))
    two_tower = {"kind": "two-tower", "model": save_model()}
    experiment["systems"] |= {"dense": two_tower, "search": two_tower | {"scope": "corpus"}}
    experiment["order"] = {"queries": 2, "shuffles": 1}
    expected = harness.run(experiment, store="store.sqlite").summary["systems"]
    program = (
        "import harness, json, sys\n"
        "result = harness.run(json.loads(sys.argv[1]), store='store.sqlite', offline=True)\n"
        "assert 'torch' not in sys.modules\n"
        "print(json.dumps(result.summary['systems']))"
    )
    command = [sys.executable, "-c", program, json.dumps(experiment)]
    actual = json.loads(subprocess.check_output(command))
    assert actual["local"] == json.loads(json.dumps(expected["local"]))
    for name, key in itertools.product(["dense", "search"], ["metrics", "truncation", "models"]):
        assert actual[name][key] == expected[name][key]


@pytest.mark.parametrize("depths", [[2, 5, 10], [10, 5, 2]])
def test_depth_grid_shares_scores_but_not_latency(depths, save_model, computed_inputs):
    model = save_model("BertForSequenceClassification")
    experiment = create_experiment("cross-encoder", model, depth=depths)
    expected = run_experiment(experiment)
    assert len(set(computed_inputs)) == QUERY_COUNT * DOCUMENT_COUNT
    assert len(computed_inputs) <= 1.25 * QUERY_COUNT * DOCUMENT_COUNT
    for depth, queries in zip(depths, expected.values(), strict=True):
        assert [latency for _, latency in queries] == [
            pytest.approx(5 + depth, rel=0.35)
        ] * QUERY_COUNT
    computed_inputs.clear()
    assert repr(run_experiment(experiment)) == repr(expected)
    assert not computed_inputs


def test_fresh_run_scores_again_and_resumes(save_model, computed_inputs, monkeypatch):
    experiment = create_experiment("cross-encoder", save_model("BertForSequenceClassification"))
    expected, measure_call = list_scores(experiment), batch_queue.measure_call
    computed_inputs.clear()

    def fail_sixth_query(function, inputs):
        if len(computed_inputs) == 5 * DOCUMENT_COUNT:
            raise InputError("interrupted")
        return measure_call(function, inputs)

    with monkeypatch.context() as patch, pytest.raises(InputError, match="interrupted"):
        patch.setattr(batch_queue, "measure_call", fail_sixth_query)
        list_scores(experiment, fresh=True)
    assert list_scores(experiment, fresh=True) == expected
    assert len(computed_inputs) == len(set(computed_inputs)) == QUERY_COUNT * DOCUMENT_COUNT


@pytest.mark.parametrize("kind", ARCHITECTURE_BY_KIND)
def test_changed_weights_are_scored_again(kind, save_model, computed_inputs, monkeypatch):
    monkeypatch.setattr("harness.backends.embedded._ANSWER_TOKENS", 1)
    experiment = create_experiment(kind, save_model(ARCHITECTURE_BY_KIND[kind]))
    original_scores = list_scores(experiment, limit=2)
    save_model(ARCHITECTURE_BY_KIND[kind], seed=1)
    changed_scores = list_scores(experiment, limit=2)
    assert changed_scores != original_scores
    assert list_scores(experiment, limit=2, fresh=True) == changed_scores
    save_model(ARCHITECTURE_BY_KIND[kind])
    computed_inputs.clear()
    assert list_scores(experiment, limit=2) == original_scores
    assert not computed_inputs


@pytest.mark.parametrize("store", [None, "service.sqlite"])
def test_reranker_replays_only_with_a_store(store, save_model, computed_inputs):
    result = run_system("cross-encoder", save_model("BertForSequenceClassification"), out="out")
    with harness.Reranker.from_result("out", "local", deadline_ms=60_000, store=store) as reranker:
        computed_inputs.clear()
        scores = [list(reranker.rerank(QUERY, TEXTS).scores) for _ in range(3)]
    assert scores == [pytest.approx(sorted(get_scores(result), reverse=True))] * 3
    assert len(computed_inputs) == len(TEXTS) * (1 if store else 3)


@pytest.mark.parametrize(
    ("kind", "architecture"),
    [("cross-encoder", "BertForSequenceClassification"), ("two-tower", "BertModel")],
)
def test_instruction_precedes_the_query_and_the_best_passage_counts(kind, architecture, save_model):
    model = save_model(architecture, num_labels=1)
    passages = ["red cat", "red dog", "red green", "cat cat"]
    scores = get_scores(run_system(kind, model, passages, query=f"ask {QUERY}"))
    documents = [" ".join(passages[:2]), " ".join(passages[2:])]
    result = run_system(kind, model, documents, 2, passages="all", instruction="ask")
    assert get_scores(result) == pytest.approx([max(scores[:2]), max(scores[2:])], abs=1e-5)


def test_cutoff_announces_query_with_one_candidate(save_model, monkeypatch):
    announced_jobs, expect_jobs = [], batch_queue.BatchQueue.expect_jobs

    def record_jobs(queue, jobs):
        announced_jobs.append(list(jobs))
        expect_jobs(queue, announced_jobs[-1])

    monkeypatch.setattr(batch_queue.BatchQueue, "expect_jobs", record_jobs)
    model = save_model("BertForSequenceClassification")
    dataset = {
        "corpus": [{"id": word, "text": word} for word in WORDS[:3]],
        "queries": [{"id": word, "text": word} for word in WORDS[:3]],
        "qrels": [{"qid": word, "docno": word, "grade": 1} for word in WORDS[:3]],
    }
    systems = {"local": {"kind": "cross-encoder", "model": model}}
    harness.run({"dataset": dataset, "systems": systems, "cutoff": {"min_recall": 0.9}})
    assert [len(job.inputs) for job in announced_jobs[0]] == [1, 1, 1]


def test_hub_timeout_fits_a_selector(save_model, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    run_system("two-tower", save_model())
    assert constants.HF_HUB_ETAG_TIMEOUT * 1000 < 2**31
