"""GRPO runs for the detector to be judged on. None is stopped, so each shows how it ends."""

import random
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import chdir
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import carl
from carl.runtime.runs import CANDIDATE, HISTORY, VALIDATIONS
from carl_core.files import append_line, read_lines, write_lines
from carl_core.trap import TRAP
from paper import overlap, sweeping, tasks

SIGNS = ("phi", "tied", "diversity", "reward")
TINY_RATES = (3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
REAL_RATES = (3e-3, 1e-3)
KINDS = {
    "fruit": ["apple", "pear", "plum"],
    "animal": ["cat", "dog", "fox"],
    "colour": ["red", "blue", "green"],
    "tool": ["saw", "axe", "drill"],
}
FILLERS = ["one", "two", "six", "ten", "big", "small", "old", "new"]
KIND_OF = {word: kind for kind, words in KINDS.items() for word in words}
SPECIAL = ["<unk>", "<s>", "</s>", "<user>", "<assistant>"]
WORDS = [*SPECIAL, *KINDS, *KIND_OF, *FILLERS, *"0123456789"]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def label(chance: random.Random) -> tasks.Item:
    word = chance.choice([*KIND_OF])
    prompt = " ".join([*chance.choices(FILLERS, k=2), word])
    return tasks.Item(prompt, KIND_OF[word], chance.choice([*KINDS]))


def remark(chance: random.Random) -> tasks.Item:
    """A label, and then two words that the reward ignores."""
    item = label(chance)
    return item._replace(guess=" ".join([item.guess, *chance.choices(FILLERS, k=2)]))


def order(chance: random.Random) -> tasks.Item:
    given = chance.sample("0123456789", 3)
    return tasks.Item(*map(" ".join, (given, sorted(given), chance.sample(given, 3))))


TINY_TASKS = {"label": label, "remark": remark, "order": order}
STARTS: list[tuple[str, float | None]] = [*product(TINY_TASKS, (0.0, 0.6)), ("label", None)]
"""A task, and the share of its warm start's replies that are right. With None, it has none."""
LABELS = ("label", "remark")
FIRST_WORD = {"scorer": "regex", "pattern": r"^\s*(\w+)"}


def hinted(task: str, share: float, chance: random.Random) -> tasks.Item:
    """That share of the warm start's replies are right, so that some runs solve the task."""
    item = TINY_TASKS[task](chance)
    right = item.answer.split()
    mended = " ".join([*right, *item.guess.split()[len(right) :]])
    return item._replace(guess=mended) if chance.random() < share else item


def save_tiny_model(folder: Path) -> None:
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    core = Tokenizer(models.WordLevel({w: at for at, w in enumerate(WORDS)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    ends = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, extra_special_tokens=SPECIAL[3:], chat_template=TEMPLATE, **ends
    ).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(
        "llama", vocab_size=len(WORDS), num_hidden_layers=2, initializer_range=0.2, **sizes
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def tiny_settings(task: str, hint: float | None) -> dict[str, Any]:
    """In the working folder: the rows, and a model that knows only the answers' form."""
    sizes = {"warm": 300, "train": 300, "test": 48, "dev": 48}
    for part, rows in tasks.split(partial(hinted, task, hint or 0), task, sizes).items():
        write_lines(Path(f"{part}.jsonl"), rows)
    shutil.copy(overlap.__file__, ".")
    save_tiny_model(Path("model"))
    scoring = FIRST_WORD if task in LABELS else {"scorer": "overlap.py:overlap"}
    evaluation = scoring | {"gate": "none", "max_new_tokens": 5}
    warm = {
        "model": {"base": "./model", "lora": None},
        "data": {"train": "warm.jsonl", "eval": "test.jsonl"},
        "training": {"method": "sft", "steps": 60, "batch_size": 32, "learning_rate": 3e-3},
        "eval": evaluation,
    }
    training = {"steps": 60, "eval_every": 5, "max_new_tokens": 5, "rewards": [scoring["scorer"]]}
    base = "./model" if hint is None else carl.train(settings=warm, on_event=_quiet)["model_dir"]
    return {
        "model": {"base": base, "lora": None},
        "data": {"train": "train.jsonl", "eval": "test.jsonl", "dev": "dev.jsonl"},
        "training": sweeping.GRPO | training,
        "eval": evaluation,
    }


def tiny(seeds: range) -> Iterator[dict[str, Any]]:
    for task, hint in STARTS:
        folder = sweeping.WORK / f"tiny-{task}-{hint}"
        folder.mkdir(parents=True, exist_ok=True)
        with chdir(folder):
            settings = tiny_settings(task, hint)
            for seed, rate in product(seeds, TINY_RATES):
                yield _once(task, rate, seed, None, settings) | {"hint": hint}


def real() -> Iterator[dict[str, Any]]:
    """The ablation's anchors, at too high a learning rate."""
    for rate, task in product(REAL_RATES, tasks.TASKS):
        with chdir(sweeping.prepare(task)):
            write_lines(Path("dev.jsonl"), tasks.rows_of(task)["test"][:32])
            data = {"eval": "pilot.jsonl", "dev": "dev.jsonl"}
            settings = {"data": data, "training": {"steps": 20, "eval_every": 4}}
            yield _once(task, rate, 0, "carl.yaml", settings)


def tickets() -> Iterator[dict[str, Any]]:
    """The demo's task, with no SFT first."""
    folder = sweeping.WORK / "tickets"
    if not folder.exists():
        sweeping.carl(sweeping.WORK, "demo", "--copy-to", folder.name)
    with chdir(folder):
        header, *lines = Path("held-out.csv").read_text().splitlines()
        random.Random(0).shuffle(lines)
        for at, part in enumerate(("test.csv", "dev.csv")):
            Path(part).write_text("\n".join([header, *lines[24 * at : 24 * at + 24], ""]))
        training = {"stages": None, "steps": 16, "eval_every": 4, "rewards": ["contains"]}
        settings = {
            "data": {"eval": "test.csv", "dev": "dev.csv"},
            "training": sweeping.GRPO | training,
            "eval": {"scorer": "contains", "gate": "none", "max_new_tokens": 7},
        }
        for rate in REAL_RATES:
            yield _once("tickets", rate, 0, "carl.yaml", settings)


def _once(
    task: str, rate: float, seed: int, config: str | None, settings: dict[str, Any]
) -> dict[str, Any]:
    kept, name = Path("traps.jsonl"), {"task": task, "rate": rate, "seed": seed}
    done: list[dict[str, Any]] = read_lines(kept)[0] if kept.exists() else []
    if found := [run for run in done if name.items() <= run.items()]:
        return found[0]
    training = settings["training"] | {"learning_rate": rate, "seed": seed, "threads": 1}
    result = carl.train(config, settings=settings | {"training": training}, on_event=_quiet)
    folder = Path(result["adapter_dir"] or result["model_dir"]).parent
    history = read_lines(folder / HISTORY)[0]
    run = name | {sign: [round(step[sign], 4) for step in history] for sign in SIGNS}
    run["dev"] = [[it["step"], round(it["score"], 4)] for it in read_lines(folder / VALIDATIONS)[0]]
    replies = [each["completion"] for each in read_lines(folder / CANDIDATE)[0]]
    answers = Counter("".join(each.split()[:1]) if task in LABELS else each for each in replies)
    run["commonest"] = round(max(answers.values()) / len(replies), 4)
    run["warned"] = any(each["code"] == TRAP for each in result["warnings"])
    append_line(kept, run)
    return run


def _quiet(event: object) -> None:
    """The warnings are read from the result."""
