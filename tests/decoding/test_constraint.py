"""Decoding held to a database."""

import contextlib
import json
import shutil
import sqlite3

import numpy as np
import pytest
import runs
import tiny
import tokenizers
import torch
import transformers
from bird_folders import make_database, make_split, record

from jaxft import api
from jaxft.decoding.constraint import Constraint, Vocabulary
from jaxft.decoding.generator import Generator
from jaxft.errors import UserError
from jaxft.sql.engines import sqlite
from jaxft.tasks.bird.answers import SqlRules

JOINED = "FROM customer AS T1 INNER JOIN `order` AS T2 ON T1.id = T2.customer_id"
TRAINED_ON = f"SELECT name, city {JOINED} WHERE"


def allows(mask, token):
    return bool(mask[token // 32] >> token % 32 & 1)


def is_accepted(vocabulary, tokenizer, rules, text):
    """By the masks and checks, which hold from the start here, as they do once a draft has failed."""
    constraint, ids = (
        Constraint(vocabulary, rules, tokenizer.decode),
        tokenizer.encode(text, add_special_tokens=False),
    )
    constraint.end_draft()
    for count, token in enumerate([*ids, tokenizer.eos_token_id], 1):
        if not allows(constraint.allowed(), token):
            return False
        constraint.advance(token)
        if constraint.tokens != ids[:count]:
            return False
    return constraint.is_done


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    return make_database(tmp_path_factory.mktemp("shop") / "shop.sqlite")


@pytest.fixture(scope="module")
def shop(database):
    tokenizer = tiny.byte_tokenizer(TRAINED_ON)
    return Vocabulary(tokenizer, len(tokenizer), [tokenizer.eos_token_id]), tokenizer, SqlRules(database)


@pytest.mark.parametrize(
    "text",
    [
        f"SELECT T2.`Unit Price` {JOINED} WHERE T1.city = 'Zürich 東京';",
        "select name from customer",
        "-- customer\nSELECT name FROM customer",
        "SELECT name FROM customer -- all",
        "SELECT name FROM customer; -- all",
        "SELECT name FROM customer AS c NOT INDEXED WHERE id > 1",
        "WITH a AS (SELECT größe€ FROM 城市), 城市 AS (SELECT id AS größe€ FROM customer) SELECT * FROM a",
        "With pleasure. Select it so:\n```sql\nSELECT name FROM customer\n```",
        "<think>\nSELECT nothing FROM nowhere, or\nSELECT (\n</think>\n\nSELECT name FROM customer",
    ],
)
def test_a_good_answer_is_left_as_it_is(shop, text):
    assert is_accepted(*shop, text)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "I cannot say.",
        "SELECT name FROM customer WHERE",
        "SELECT name FROM customer; DROP TABLE customer",
        "SELECT name FROM customer WHERE COUNT(*) > 1",
        "<think>\nSELECT name FROM customer",
        "DELETE FROM customer",
        f"SELECT T2.name {JOINED}",
    ],
)
def test_a_bad_answer_cannot_end(shop, text):
    assert not is_accepted(*shop, text)


@pytest.mark.parametrize("seed", range(24))
def test_whatever_a_writer_wants_what_it_finishes_compiles_and_keeps_its_column(shop, database, seed):
    """It writes a faulty query, and where it may not, any allowed token. It ends as soon as it can then."""
    vocabulary, tokenizer, rules = shop
    generator = np.random.default_rng(seed)
    columns = {"T1.name": "name", "T2.name": "name", "T1.`Unit Price`": "Unit Price", "T3.city": "city"}
    selected, compared = generator.choice([*columns, "id", "nom_é", "YEAR(T1.id)"], 2)
    source = generator.choice([JOINED, "FROM customer AS T1", "FROM orders AS T2"])
    lead = generator.choice(["", "Voilà:\n```sql\n", "<think>é</think>\n"])
    wanted = tokenizer.encode(f"{lead}SELECT {selected} {source} WHERE {compared} = 1")
    constraint = Constraint(vocabulary, rules, tokenizer.decode)
    while not constraint.is_done:
        mask = constraint.allowed()
        count = len(constraint.tokens)
        wishes = wanted[count : count + 1] if constraint.tokens == wanted[:count] else []
        argument = "1" if tokenizer.decode(constraint.tokens).endswith("(") else ""
        order = [*wishes, tokenizer.eos_token_id, *tokenizer.encode(f"{argument})")]
        order += generator.permutation(len(tokenizer)).tolist()
        allowed = [token for token in range(len(tokenizer)) if allows(mask, token)]
        assert constraint.forced() is None or allowed == [constraint.forced()]
        assert [token for token in order[:12] if constraint.allows(token) != (token in allowed)] == []
        constraint.advance(next(token for token in order if allows(mask, token)))
        assert constraint.steps < 1000
    answer = tokenizer.decode(constraint.tokens)
    assert answer.startswith(f"{lead}SELECT ")
    with contextlib.closing(sqlite3.connect(database)) as connection:
        connection.execute(f"EXPLAIN {answer.removeprefix(lead)}")
    # A column that the database has must be moved to its table, and not be exchanged for another.
    assert columns.get(selected, "") in answer.partition(" FROM ")[0], answer


@pytest.mark.parametrize("form", ["{}", "Größe: 東京\n```sql\n{}\n```"])
@pytest.mark.parametrize(("table", "is_done"), [("order", True), ("order WHERE nothing = 1", False)])
def test_a_failed_draft_is_tidied_without_asking_the_model(shop, form, table, is_done):
    vocabulary, tokenizer, rules = shop
    constraint = Constraint(vocabulary, rules, tokenizer.decode)
    draft = tokenizer.encode(form.format(f"SELECT Unit Price FROM {table}"), add_special_tokens=False)
    for token in [*draft, tokenizer.eos_token_id]:
        constraint.advance(token)
    tidied = form.format("SELECT `Unit Price` FROM `order`")
    assert (constraint.is_done, constraint.draft) == (is_done, draft)
    assert tokenizer.decode(constraint.tokens).startswith(tidied if is_done else tidied.removesuffix("\n```"))


@pytest.mark.parametrize("text", ["a</s>", "<end>", "e\u0301"])
def test_tidying_keeps_a_string_that_the_tokenizer_would_read_otherwise(shop, text):
    tokenizer = tiny.byte_tokenizer(TRAINED_ON)
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.NFC()
    vocabulary = Vocabulary(tokenizer, len(tokenizer), [tokenizer.eos_token_id])
    constraint = Constraint(vocabulary, shop[2], tokenizer.decode)
    draft = vocabulary.tokenizer.greedy_tokenize(f"SELECT '{text}' FROM order")
    for token in [*draft, tokenizer.eos_token_id]:
        constraint.advance(token)
    assert tokenizer.decode(constraint.tokens).startswith(f"SELECT '{text}'")
    assert not {*constraint.tokens} & tokenizer.added_tokens_decoder.keys()


def test_a_failed_drafts_reasoning_is_read_once_for_each_token(shop):
    vocabulary, tokenizer, rules = shop
    reads = []
    constraint = Constraint(vocabulary, rules, lambda ids: reads.append(len(ids)) or tokenizer.decode(ids))
    draft = tokenizer.encode(f"<think>{'x' * 100}</think>\nSELECT nothing FROM customer")
    for token in [*draft, tokenizer.eos_token_id]:
        constraint.advance(token)
    assert reads.count(50) == 1 and constraint.steps >= len(constraint.tokens) > 100


class Script:
    """A constraint that bans some tokens, takes tokens back at some steps, and once changes some."""

    def __init__(self, words):
        self.tokens, self.is_done, self.steps, self.words, self.chosen = [], False, 0, words, []

    def allowed(self):
        return np.full(self.words, 0x55555554 << self.steps % 2, np.uint32)

    def end_draft(self):
        pass

    def allows(self, token):
        return allows(self.allowed(), token)

    def forced(self):
        return None

    def advance(self, token):
        self.chosen.append((list(self.tokens), self.steps % 2, token))
        self.steps += 1
        self.tokens = [*self.tokens, token][: {3: 0, 9: 2, 10: 2}.get(self.steps)]
        if self.steps == 13:
            self.tokens[1:3] = [7, 8, 9]


@pytest.mark.mostly_slow
@pytest.mark.parametrize("options", [{}, {"model_type": "mistral", "sliding_window": 4}])
def test_after_backing_up_each_token_is_the_one_that_transformers_picks_under_the_mask(tmp_path, options):
    folder = tiny.save_model(tmp_path, **options)
    job, reference, scripts = tiny.make_job(folder), tiny.load_torch(folder), []
    prompts = np.random.default_rng(0).integers(4, 100, (70, 7)).tolist()  # More than there are slots.

    def start(prompt):
        scripts.append((prompt, Script(-(-job.model.spec.vocabulary // 32))))
        return scripts[-1][1]

    starts = [(lambda prompt=prompt: start(prompt)) if n % 4 else None for n, prompt in enumerate(prompts)]
    weights = job.adapted.load_frozen() | job.initial_trainable()
    generator = job.generator(16)
    generator.stop_tokens = []
    answers = generator.sample(weights, prompts, starts=starts)
    for prompt, script in scripts:
        assert len(script.chosen) == 16
        assert answers[prompts.index(prompt)] == [script.tokens]
        for before, odd, token in script.chosen:
            logits = reference(torch.tensor([prompt + before])).logits[0, -1]
            allowed = [n for n in range(len(logits)) if n % 2 == odd and n % 32 > 1]
            assert token == allowed[logits[allowed].argmax()]
    assert [each[0] for each in answers[::4]] == [
        tiny.torch_greedy(reference, ids, 16) for ids in prompts[::4]
    ]


class FailedDraft(Script):
    """A constraint that keeps three tokens of a draft that ran out of room."""

    def allowed(self):
        return np.full(self.words, 2**32 - 1, np.uint32)

    def advance(self, token):
        self.chosen.append(token)
        self.steps += 1
        self.tokens.append(token)

    def end_draft(self):
        if len(self.chosen) == self.steps:
            self.tokens = self.tokens[:3]
            self.steps = 3


def test_the_end_of_a_failed_draft_takes_no_room_from_the_answer(tmp_path):
    folder = tiny.save_model(tmp_path)
    job = tiny.make_job(folder)
    generator = job.generator(16)
    generator.stop_tokens = []
    script = FailedDraft(-(-job.model.spec.vocabulary // 32))
    weights = job.adapted.load_frozen() | job.initial_trainable()
    answers = generator.sample(weights, [[5, 6, 7]], starts=[lambda: script])
    expected = tiny.torch_greedy(tiny.load_torch(folder), [5, 6, 7], 16)
    assert script.chosen == expected + expected[3:]
    assert answers == [[expected]]


@pytest.fixture(scope="module")
def mistaken(tmp_path_factory):
    """A run that has learnt one query by heart, and databases in which its column is in another table."""
    root, tokenizer = tmp_path_factory.mktemp("mistaken"), tiny.byte_tokenizer(TRAINED_ON)
    tiny.save_model(root / "model", vocab_size=len(tokenizer) + 3, max_position_embeddings=512)
    tokenizer.save_pretrained(root / "model")
    tables = "CREATE TABLE a (id PRIMARY KEY, {}); CREATE TABLE b (id REFERENCES a, {}); "
    rows = "INSERT INTO a VALUES (1, 2); INSERT INTO b VALUES (1, 3);"
    asked = [record("SELECT a.x FROM a, b", question=f"Q{n}") for n in range(8)]
    make_split(root / "bird/train", "train", asked, tables.format("x", "y") + rows)
    make_split(
        root / "bird/dev", "dev", [record("SELECT x FROM b", question="Q1")], tables.format("y", "x") + rows
    )
    keys = {"model.name": str(root / "model"), "model.max_length": 256, "tasks.bird.path": str(root / "bird")}
    keys |= {
        "adapter.kind": "none",
        "train.steps": 60,
        "optimizer.learning_rate": 1e-2,
        "checkpoint.every": 0,
    }
    keys |= {"evaluation.max_new_tokens": 48, "tasks.bird.example_values": 0, "output_dir": str(root / "run")}
    keys["tasks.bird.constrain"] = False
    return api.train("bird", keys), root / "bird/dev/dev_databases/shop/shop.sqlite"


def test_evaluation_and_voting_find_the_column_and_say_that_they_were_constrained(mistaken):
    run, _ = mistaken
    assert (run.scores["bird/constrained"], run.scores["bird/failures/unknown_column"]) == (0, 1)
    for keys in ({}, {"evaluation.temperature": 0.3, "evaluation.samples": 3}):
        scores = api.evaluate(run=run.folder, keys={"tasks.bird.constrain": True, **keys}).scores
        assert (scores["bird/constrained"], scores["bird/execution_accuracy"]) == (1, 100)


def test_the_unconstrained_score_is_free_decodings_without_decoding_twice(mistaken, tmp_path, monkeypatch):
    run, _ = mistaken
    calls, sample = [], Generator.sample
    monkeypatch.setattr(Generator, "sample", lambda *given: calls.append(1) or sample(*given))
    found = api.evaluate(run=run.folder, keys={"tasks.bird.constrain": True, "output_dir": str(tmp_path)})
    held, free = (
        json.loads((each / "predictions/bird-60.jsonl").read_text()) for each in (tmp_path, run.folder)
    )
    assert held["unconstrained_prediction"] == free["prediction"] != held["prediction"]
    assert (found.scores["bird/unconstrained_accuracy"], len(calls)) == (0, 1)


@pytest.mark.slow
def test_a_run_and_an_export_answer_under_the_constraint(mistaken):
    run, database = mistaken
    keys = {"tasks.bird.example_values": 0, "evaluation.max_new_tokens": 48, "model.max_length": 256}
    assert "no such column" in api.load(run.folder / "export", keys).ask(database, "Q1").error
    keys["tasks.bird.constrain"] = True
    assert api.load(run.folder / "export", keys).ask(database, "Q1").rows == [(3,)]
    assert api.load(run=run.folder, keys=keys).ask(database, "Q1").rows == [(3,)]


@pytest.mark.slow
def test_a_new_run_is_constrained_and_so_is_its_export_and_a_model_without_settings(mistaken, tmp_path):
    run, database = mistaken
    keys = {"tasks.bird.example_values": 0, "evaluation.max_new_tokens": 48, "model.max_length": 256}
    plain = shutil.copytree(run.folder / "export", tmp_path / "plain")
    (plain / "jaxft_prompt.json").unlink()
    assert api.load(plain, keys).ask(database, "Q1").rows == [(3,)]
    keys |= {"model.name": plain, "tasks.bird.path": database.parents[3], "output_dir": tmp_path / "run"}
    new = api.train("bird", keys | {"train.steps": 1, "optimizer.learning_rate": 0})
    scores = (new.scores[f"bird/{name}"] for name in ("constrained", "execution_accuracy"))
    assert (*scores, new.scores["bird/unconstrained_accuracy"]) == (1, 100, 0)
    assert json.loads((new.folder / "export/jaxft_prompt.json").read_text())["tasks.bird.constrain"] is True


@pytest.mark.slow
def test_a_tokenizer_that_llguidance_cannot_read_is_named_as_the_cause(llama, tmp_path):
    with pytest.raises(UserError, match="cannot be constrained with this model's tokenizer"):
        runs.train("bird", tmp_path, model__name=llama, tasks__bird__constrain=True, evaluation__limit=1)


def gold_queries(folder):
    """Those that compile, by database."""
    found = {}
    for each in json.loads(next(folder.glob(f"{folder.name}.json")).read_text()):
        database = folder / f"{folder.name}_databases" / each["db_id"] / f"{each['db_id']}.sqlite"
        found.setdefault(database, []).append(each["SQL"].strip())
    broken = {database: sqlite.Sqlite(database).broken_queries(own) for database, own in found.items()}
    return {database: [sql for sql in own if sql not in broken[database]] for database, own in found.items()}


@pytest.mark.slow
def test_birds_gold_queries_are_accepted_token_by_token(shared_data, request):
    every = request.config.getoption("--gold-every")
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    vocabulary, refused, count = Vocabulary(tokenizer, len(tokenizer), [tokenizer.eos_token_id]), [], 0
    gold = gold_queries(shared_data / "bird_schemas_only/train") | gold_queries(shared_data / "bird/dev")
    for database, queries in gold.items():
        rules, count = SqlRules(database), count + len(queries[::every])
        refused += [sql for sql in queries[::every] if not is_accepted(vocabulary, tokenizer, rules, sql)]
    print(f"{len(refused)} of {count} refused", *refused, sep="\n")
    assert count * every > 9000
    assert refused == []
