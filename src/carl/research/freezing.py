"""A config with its defaults pinned, so that one change can't drag others along with it."""

from pathlib import Path
from typing import Any

from carl.evals import measures
from carl.evals.scorers import BITS, LOG_LOSS, LOSS, PASS_FAIL, PREFERENCE
from carl.runtime.runs import CONFIG, Run
from carl.train.config import load_config, portable
from carl.train.plan import Plan
from carl.train.schema import Config
from carl_core.errors import InputError

METRICS = ("accuracy", LOG_LOSS, BITS)
# Unlike a loss for each token, these mean the same under any tokenizer.
_STAND_INS = {LOSS: BITS, PREFERENCE: LOG_LOSS}
_DEFAULTS = Config.model_validate({"model": {"base": "?"}, "data": {"train": "?"}})


def thawed(run: Run) -> Config:
    """A run's config, less the values that only followed from others."""
    config = load_config(run.path / CONFIG, [("hypothesis", None, "the run")], run.path)
    drops = (it["message"] for it in run.read()["warnings"] if it["code"] == "carl.data.dropped")
    if config.preprocessing.overlong == "drop" and not any("being over" in it for it in drops):
        config.preprocessing.max_length = None
    if (lora := config.model.lora) and lora.alpha == 2 * lora.rank:
        lora.alpha = None
    if config.training.method not in ("grpo", "cascade"):
        config.training.max_new_tokens = None
    return config


def freeze(given: Config, plan: Plan, metric: str | None, root: Path) -> dict[str, Any]:
    """As a short carl.yaml. Only what must fit the rows or the model is left open."""
    if "test" not in plan.sets:
        raise InputError(
            "carl.research.no_test_rows",
            "This config holds no rows out, so nothing could be compared.",
            "Remove `eval.gate: none`, or name the test rows in data.eval.",
        )
    config = plan.config.model_copy(deep=True)
    config.hypothesis = None
    config.preprocessing.max_length = given.preprocessing.max_length
    config.preprocessing.chat_template = given.preprocessing.chat_template
    if config.model.lora and given.model.lora:
        config.model.lora.alpha = given.model.lora.alpha
    if config.training.method != "grpo":
        config.training.max_new_tokens = given.training.max_new_tokens
    if (scorer := _scorer(metric, plan)) != config.eval.scorer:
        # Both were on the old scorer's scale.
        config.eval.scorer, config.eval.min_gain, config.eval.margin = scorer, 0, None

    full = config.model_dump(mode="json")
    values = _differing(full, _DEFAULTS.model_dump(mode="json"))
    if config.model.start_adapter and config.model.lora:
        values["model"].pop("lora", None)
    elif lora := config.model.lora:
        values["model"]["lora"] = {"rank": lora.rank} | values["model"].get("lora", {})
    if stages := full["training"]["stages"]:
        shared = full["training"] | {"data": None, "columns": None}
        for stage in stages:
            if stage["method"] != "grpo":
                stage["max_new_tokens"] = shared["max_new_tokens"]
        values["training"]["stages"] = [_differing(stage, shared) for stage in stages]
    frozen: dict[str, Any] = portable(values, root, root)
    return frozen


def metric_of(scorer: str) -> str:
    return "accuracy" if scorer in PASS_FAIL else scorer if scorer in METRICS else "score"


def _scorer(metric: str | None, plan: Plan) -> str:
    own = str(plan.config.eval.scorer)
    if metric is None:
        return _STAND_INS.get(own, own)
    if (metric := metric.replace("-", "_")) not in METRICS:
        hint = f"Choose from {', '.join(METRICS)}."
        raise InputError("carl.usage.invalid", f"There is no metric '{metric}'.", hint)
    if metric != "accuracy":
        return metric
    found = own if own in PASS_FAIL else measures.scorer_for(plan.sets["test"].rows)
    if found in PASS_FAIL:
        return str(found)
    raise InputError(
        "carl.usage.invalid",
        "These rows have no short answers to be right or wrong about.",
        "Set eval.scorer to a check such as contains, or use --metric bits_per_character.",
    )


def _differing(values: dict[str, Any], usual: dict[str, Any]) -> dict[str, Any]:
    found = {}
    for key, value in values.items():
        if key in usual and value == usual[key]:
            continue
        # A coherence block stays whole: with a key left out, it would mean something else.
        nested = isinstance(value, dict) and isinstance(usual.get(key), dict) and key != "coherence"
        found[key] = _differing(value, usual[key]) if nested else value
    return found
