"""One held-out evaluation, in a process of its own: `python -m benchmarks.eval_side JOB.json`."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.workloads import EVAL_TOKENS, Row, tickets
from carl.data.encoding import Encoder
from carl.data.rows import Row as CarlRow
from carl.engine.opening import open_chat, open_policy
from carl.evals.evaluate import Evaluator
from carl.evals.user_scorer import load_scorer
from carl.runtime.models import ModelSource

ON_GPU = torch.cuda.is_available()
Answering = Callable[[list[Row]], list[str]]


def ours(model: str) -> Answering:
    """What `carl eval run` does once its model is loaded: scores and coherence too."""
    source = ModelSource(model, model)
    chat = open_chat(source)
    policy = open_policy(source, chat, "cuda" if ON_GPU else "cpu")
    evaluator = Evaluator(policy, Encoder(chat, None), load_scorer("exact"), EVAL_TOKENS)

    def answer(rows: list[Row]) -> list[str]:
        given = [
            CarlRow(line, row["prompt"], row["completion"][0]["content"])
            for line, row in enumerate(rows)
        ]
        return [result.completion or "" for result in evaluator(given)]

    return answer


def theirs(name: str, batch: int) -> Answering:
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    dtype = torch.bfloat16 if ON_GPU else torch.float32
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to("cuda" if ON_GPU else "cpu")

    def answer(rows: list[Row]) -> list[str]:
        replies = []
        for start in range(0, len(rows), batch):
            prompts = [row["prompt"] for row in rows[start : start + batch]]
            inputs = tokenizer.apply_chat_template(
                prompts, add_generation_prompt=True, padding=True, return_tensors="pt"
            ).to(model.device)
            ids = model.generate(**inputs, max_new_tokens=EVAL_TOKENS, do_sample=False)
            new = ids[:, inputs["input_ids"].shape[1] :]
            replies += tokenizer.batch_decode(new, skip_special_tokens=True)
        return replies

    return answer


def main(job_file: Path) -> None:
    job = json.loads(job_file.read_text())
    answer = theirs(job["model"], job["batch"]) if job["batch"] else ours(job["model"])
    rows, seconds = tickets(job["rows"]), []
    for some in (rows[:8], *[rows] * job["passes"]):
        began = time.perf_counter()
        replies = answer(some)
        seconds.append(time.perf_counter() - began)
    result = {
        "seconds": seconds,
        "replies": [reply.strip() for reply in replies],
        "gpu_bytes": torch.cuda.max_memory_allocated() if ON_GPU else None,
    }
    job_file.with_name("result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
