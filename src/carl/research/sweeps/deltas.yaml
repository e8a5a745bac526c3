# Changes to try: `carl research sweep add --delta NAME`. Edit these, or add your own.
# x2 is twice the anchor's value. --set takes the place of a delta's overrides.
# A change that does worse is rejected only if it still does with each step of its adequacy plan.
format: 1
deltas:
  rank:
    family: model
    description: Another LoRA rank.
    rationale: A higher rank can hold more; a lower one is cheaper, and has less room to memorise.
    overrides: {model.lora.rank: x2, model.lora.alpha: x2}
    parameter_adequacy_plan:
      - {training.learning_rate: x0.3}
      - {training.learning_rate: x3}
  targets:
    family: model
    description: LoRA on other modules.
    rationale: Attention alone is far fewer weights to train, but the MLP often matters more.
    overrides:
      model.lora.targets: [q_proj, k_proj, v_proj, o_proj]
    parameter_adequacy_plan:
      - {training.learning_rate: x0.3}
      - {training.learning_rate: x3}
  learning_rate:
    family: training
    description: Another learning rate.
    rationale: Of all the settings, this is the one most likely to be far from its best value.
    overrides: {training.learning_rate: x3}
    parameter_adequacy_plan:
      - {training.steps: x2}
      - {training.warmup: 0.3, training.schedule: cosine}
  length:
    family: training
    description: Train for more or fewer steps.
    rationale: It shows whether the anchor stops too early, or has begun to overfit.
    overrides: {training.steps: x2}
    parameter_adequacy_plan:
      - {training.learning_rate: x0.3}
      - {training.learning_rate: x3}
  group_size:
    family: training
    description: Another number of completions for each prompt in GRPO.
    rationale: Larger groups tie less often and give a steadier baseline, but take longer.
    overrides: {training.group_size: x2}
    parameter_adequacy_plan:
      - {training.learning_rate: x0.3}
      - {training.learning_rate: x3}
  coherence_reward:
    family: training
    description: Add the coherence reward to GRPO.
    rationale: It may favour steadier completions, or only more confident wrong ones.
    overrides: {training.coherence: static}
    parameter_adequacy_plan:
      - {training.coherence.weight: x0.3}
      - {training.coherence.weight: x3}
  system_prompt:
    family: preprocessing
    description: Another system prompt, or none.
    rationale: A prompt is paid for on every call, and training may have made it needless.
    overrides: {preprocessing.system_prompt: null}
    parameter_adequacy_plan:
      - {training.steps: x2}
  dedup:
    family: preprocessing
    description: Keep duplicate rows, or drop them.
    rationale: Repeats give common cases more weight, which may help or only teach them by heart.
    overrides: {preprocessing.dedup: none}
    parameter_adequacy_plan:
      - {training.steps: x0.5}
      - {training.steps: x2}
  data_mix:
    family: data
    description: Mix in rows from another source.
    rationale: They may cover what the main rows miss, or only dilute them.
    example: data.mix=more.jsonl
    parameter_adequacy_plan:
      - {data.mix.share: 0.1}
      - {training.steps: x2}
  data_fraction:
    family: data
    description: Train on a share of the rows.
    rationale: If half the rows do as well, collecting more of the same won't help.
    overrides: {data.train_fraction: 0.5}
    parameter_adequacy_plan:
      - {training.steps: x2}
