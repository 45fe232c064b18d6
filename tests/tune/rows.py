"""Made-up tasks that a tiny model can learn in a few steps."""

import json
from random import Random

WORDS = ["the", "and", "of", "in", "to", "a"]


def sentence(generator, key):
    return " ".join([*generator.choices(WORDS, k=generator.randint(1, 4)), key])


def made_up(kind, count, seed):
    generator, rows = Random(seed), []
    for index in range(count):
        key = ("cat", "xyz")[index % 2]
        if kind == "label":
            rows.append({"text": sentence(generator, key), "label": ("pet", "other")[index % 2]})
        elif kind == "pair":
            rows.append({"a": sentence(generator, "it"), "b": sentence(generator, key), "label": 100 + index % 2 * 50})
        elif kind == "choice":
            choices = ["xyz", "q", "k k"][: 1 + index % 3]
            choices.insert(place := generator.randint(0, len(choices)), "cat")
            rows.append({"text": sentence(generator, "is"), "options": choices, "label": place})
        else:
            relation = ("P1", "P2")[index // 2 % 2]
            answer = {"P1": ("the", "of"), "P2": ("and", "to")}[relation][index % 2]
            rows.append({"sub_label": sentence(generator, key), "obj_label": answer, "predicate_id": relation})
    return rows


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def splits(folder, kind, sizes=(32, 12, 12)):
    """The flags for three files that share no row."""
    unique = list({json.dumps(row | {"label": None}): row for row in made_up(kind, 400, 0)}.values())
    flags = []
    for name, size in zip(("train", "dev", "test"), sizes, strict=False):
        flags += [f"--{name}", write(folder / f"{name}.jsonl", unique[:size])]
        unique = unique[size:]
    return flags
