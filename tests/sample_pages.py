"""Made-up web pages and programs for the manual, which shows their text."""

import random

from sample_data import write_jsonl

import tokenmill as tm

# A sentence takes one choice from each part.
_PARTS = {
    "en": [
        "The mayor|A farmer|Our teacher|The old pilot|My neighbour|A young doctor|The baker|Her brother",
        "painted|measured|repaired|described|visited|sold|photographed|inspected",
        "the bridge|a windmill|the library|an orchard|the harbour|a lighthouse|the station|a barn",
        "last spring|on Monday|before dawn|after the storm|in 1987|twice|at noon|during the fair",
    ],
    "de": [
        "Der Lehrer|Eine Malerin|Mein Nachbar|Die Pilotin|Ein Bauer|Ihre Schwester",
        "besuchte|verkaufte|beschrieb|reparierte|zeichnete|fand",
        "am Montag|im Winter|nach dem Sturm|gestern|vor Jahren|am Abend",
        "den Hafen|eine Scheune|das Rathaus|den Bahnhof|einen Garten|die Schule",
    ],
    "fr": [
        "Le maire|Une voisine|Mon oncle|La boulangère|Un marin|Sa sœur",
        "a visité|a vendu|a décrit|a réparé|a dessiné|a trouvé",
        "le port|une grange|la gare|un moulin|le phare|un verger",
        "lundi|en hiver|après la pluie|hier|à midi|ce matin",
    ],
}


def pages(count, seed=0):
    """Records with an id, a text, a language, a score and a host. One in fifty is long."""
    rng = random.Random(seed)
    records = []
    for number in range(count):
        language = rng.choices(list(_PARTS), [7, 2, 1])[0]
        sentences = (
            " ".join(rng.choice(part.split("|")) for part in _PARTS[language]) + "."
            for _ in range(40 if number % 50 == 49 else rng.randint(3, 8))
        )
        record = {"id": f"page-{number}", "text": " ".join(sentences), "language": language}
        host = rng.choice(["news.example.com", "physics.example.edu", "blog.example.org"])
        records.append(record | {"score": rng.randint(1, 5), "meta": {"host": host}})
    return records


def programs(count):
    return [
        f'def scale_{n}(values):\n    """Multiply each value by {n}."""\n    return [{n} * v for v in values]\n'
        for n in range(count)
    ]


def build_web_and_code(folder):
    """`data/web` and `data/code`, each with a validation split."""
    for name, records in {"web": pages(5000), "code": programs(3000)}.items():
        path = write_jsonl(folder / "corpus" / f"{name}.jsonl", records)
        tm.build(path, folder / "data" / name, tokenizer="gpt2", val="5%", workers=1)
