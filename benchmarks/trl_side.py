"""One TRL measurement, in a process of its own: `python -m benchmarks.trl_side JOB.json`."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from benchmarks.reward import never_ties
from benchmarks.workloads import GROUP_SIZE, LEARNING_RATE, LORA_RANK, Workload

ON_GPU = torch.cuda.is_available()


class StepClock(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []
        self._began = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._began = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if ON_GPU:
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self._began)


def build_trainer(
    workload: Workload, model: str, micro_batch: int, steps: int, folder: Path
) -> Any:
    settings = {
        "output_dir": str(folder / "trl"),
        "max_steps": steps,
        "learning_rate": LEARNING_RATE,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": workload.sequences // micro_batch,
        "gradient_checkpointing": False,
        "bf16": ON_GPU,
        "use_cpu": not ON_GPU,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    parts = {
        "model": AutoModelForCausalLM.from_pretrained(
            model, dtype=torch.bfloat16 if ON_GPU else torch.float32
        ),
        "peft_config": LoraConfig(
            r=LORA_RANK, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"
        ),
    }
    if workload.method == "grpo":
        config = GRPOConfig(
            **settings,
            num_generations=GROUP_SIZE,
            max_completion_length=workload.max_new_tokens,
            scale_rewards="none",
        )
        prompts = Dataset.from_list([{"prompt": row["prompt"]} for row in workload.rows])
        return GRPOTrainer(**parts, args=config, train_dataset=prompts, reward_funcs=never_ties)
    rows = Dataset.from_list(workload.rows)
    if workload.method == "dpo":
        return DPOTrainer(**parts, args=DPOConfig(**settings), train_dataset=rows)
    # An epoch is the workload's one batch, so packing changes a step's shape but not its rows.
    config = SFTConfig(**settings, packing=ON_GPU)
    return SFTTrainer(**parts, args=config, train_dataset=rows)


def main(job_file: Path) -> None:
    job = json.loads(job_file.read_text())
    clock = StepClock()
    trainer = build_trainer(
        Workload(**job["workload"]), job["model"], job["micro_batch"], job["steps"], job_file.parent
    )
    trainer.add_callback(clock)
    trainer.train()
    lengths = [line.get("completions/mean_length") for line in trainer.state.log_history]
    result = {
        "seconds": clock.seconds,
        "completion_tokens": [length for length in lengths if length is not None],
        "gpu_bytes": torch.cuda.max_memory_allocated() if ON_GPU else None,
    }
    job_file.with_name("result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
