"""The part of a model card that says how to run the upload."""

import json
from collections.abc import Iterator
from typing import Any

from carl.runtime.markdown import fenced
from carl.ship import modelfile

_PYTHON = """\
{imports}

repo = "{repo}"
{load}
tokenizer = AutoTokenizer.from_pretrained(repo)
settings = GenerationConfig.from_pretrained(repo, max_new_tokens=256)

messages = [{{"role": "user", "content": "Hello"}}]
prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
output = model.generate(**prompt.to(model.device), generation_config=settings)
print(tokenizer.decode(output[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))"""


def sections(
    export: dict[str, Any], repo: str, base: str | None, revision: str | None
) -> Iterator[str]:
    if export["format"] == "gguf":
        yield fenced(_commands(export, repo), "sh")
    else:
        yield fenced(_python(export, repo, base, revision), "python")
    if export["system_prompt"]:
        yield "The chat template supplies this system prompt when a conversation has none:"
        yield fenced(export["system_prompt"], "text")


def _commands(export: dict[str, Any], repo: str) -> str:
    name = export["name"]
    (file,) = (each for each in export["files"] if each.endswith(".gguf"))
    lines = [f"hf download {repo} --local-dir {name}", f"llama-cli -m {name}/{file} --temp 0"]
    if modelfile.NAME in export["files"]:
        lines.append(f"ollama create {name} -f {name}/{modelfile.NAME} && ollama run {name}")
    return "\n".join(lines)


def _python(export: dict[str, Any], repo: str, base: str | None, revision: str | None) -> str:
    names = ["AutoModelForCausalLM", "AutoTokenizer", "GenerationConfig"]
    imports, load = [], ["model = AutoModelForCausalLM.from_pretrained(repo)"]
    if export["format"] == "adapter":
        arguments = [json.dumps(base or "path/to/the/base/model")]
        arguments += [f"revision={json.dumps(revision)}"] * bool(revision)
        imports, load = ["from peft import PeftModel"], []
        if export["quantize"]:
            names.insert(2, "BitsAndBytesConfig")
            options = 'load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True'
            load.append(f"four_bit = BitsAndBytesConfig({options})")
            arguments.append("quantization_config=four_bit")
        load.append(f"base = AutoModelForCausalLM.from_pretrained({', '.join(arguments)})")
        load.append("model = PeftModel.from_pretrained(base, repo)")
    imports.append(f"from transformers import {', '.join(names)}")
    return _PYTHON.format(imports="\n".join(imports), repo=repo, load="\n".join(load))
