# Route a support ticket to one of four queues. The tickets are model-written, and the
# held-out ones are worded differently from those that are trained on.
name: ticket-router
model:
  base: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, alpha: 32}
data:
  train: tickets.csv
  eval: held-out.csv
  columns: {prompt: message, answer: queue}
preprocessing:
  system_prompt: >-
    You route support tickets. The queues are billing (charges, invoices and refunds),
    shipping (parcels, couriers and delivery), technical (bugs, errors and crashes) and
    account (logins, passwords and profiles). Read the customer's message, choose the one
    queue that fits it best, and answer with the queue name only.
training:
  method: cascade
  stages:
    - {method: sft, epochs: 2, batch_size: 12, learning_rate: 1e-3, warmup: 2, schedule: linear}
    - {method: grpo, steps: 10, batch_size: 8, learning_rate: 5e-5}
  group_size: 8
  max_new_tokens: 8
  rewards: [exact]
eval:
  scorer: exact
  gate: metric
