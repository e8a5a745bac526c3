"""Ways in which a file that reads cleanly may still not mean what it is taken to."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from carl.data import marks
from carl.data.columns import PARTS, Given
from carl.data.readers import Record
from carl.data.values import as_text, name_key

DOUBTFUL = "carl.data.doubtful"
_PART_OF_A_QUESTION = {
    *PARTS["prompt"],
    *PARTS["input"],
    *("text", "passage", "paragraph", "article", "document", "story", "table", "schema"),
    *("choices", "options", "endings"),
}
_SHEET_ERRORS = {"#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!"}


def doubts(
    opening: Sequence[Record],
    columns: Mapping[str, str],
    given: Given,
    unused: Sequence[str],
    classes: Collection[str],
) -> Iterator[str]:
    """Each is a message with its remedy. They go by the file's opening records."""

    def texts(name: str) -> list[str]:
        return [as_text(record.value.get(name)) or "" for record in opening]

    has_replies = columns.keys() & {"completion", "answer", "messages"}
    for name in unused:
        key, values = name_key(name), texts(name)
        if key in _PART_OF_A_QUESTION and "prompt" in columns and "input" not in given:
            asked = zip(values, texts(columns["prompt"]), strict=True)
            if any(value.strip() not in prompt for value, prompt in asked):
                yield (
                    f"the model isn't shown the column '{name}'. If it is part of the question, "
                    f"add it with --columns input={name}; `input=` says that it isn't."
                )
        elif key == "split" and len(splits := {*map(name_key, values)} - {""}) > 1:
            yield (
                f"rows of every '{name}' ({', '.join(sorted(splits)[:4])}) are read together. "
                "Save each split in a file of its own."
            )
        elif name in classes and has_replies and any(map(marks.is_against, values)):
            yield (
                f"'{name}' is taken to hold classes, so no row is dropped for it. If it marks bad "
                "examples, make its values true and false."
            )
    for name in columns.values():
        failed = [
            r.line for r, text in zip(opening, texts(name), strict=True) if text in _SHEET_ERRORS
        ]
        if failed:
            yield (
                f"'{name}' holds a spreadsheet's error, such as #N/A, on line {failed[0]}, and it "
                "is read as text. Mend or remove such rows."
            )
    answer = columns.get("answer", "")
    if any(_are_words(record.value.get(answer)) for record in opening):
        yield (
            f"'{answer}' holds lists, and each is taken whole, as JSON. If any one item would be "
            "right, keep one, or score with a function of your own."
        )


def _are_words(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, str) for item in value)
