"""Made-up personal data in text of several scripts. Keys are assembled here, so that no file holds one."""

from string import ascii_letters, ascii_lowercase, ascii_uppercase, digits

ALPHANUMERIC = ascii_letters + digits
URL_SAFE, BASE64 = ALPHANUMERIC + "-_", ALPHANUMERIC + "+/"
# What comes before an item, and after it.
SETTINGS = [
    ("Please note ", ". It changed in 2019, as section 4.2 says.\n"),
    ('{"value": "', '", "count": 12}\n'),
    ("Écrivez à (", ") dès demain. "),
    ("Подробности здесь: ", ", спасибо.\n"),
    ("Смотрите", "сегодня "),
    ("如有问题请联系", "或者留言。"),
    ("詳しくは", "までお願いします。\n"),
    ("자세한 내용은 ", "으로 보내세요. "),
    ("ติดต่อได้ที่", "ขอบคุณ "),
    ("للمزيد من المعلومات ", " شكرا\n"),
    ("अधिक जानकारी ", " पर है। "),
    ("🙂𠮷", "🙂\r\n"),
]
PHONES = [
    *("+1 N## N## ####", "+1-N##-N##-####", "+1 (N##) N##-####", "+1N##N######", "(N##) N##-####"),
    *("N##-N##-####", "N##.N##.####", "1-800-N##-####", "+44 20 #### ####", "+44 (0)20 #### ####"),
    *("020 7### ####", "07### ######", "+49 30 ########", "+33 6 ## ## ## ##", "06 ## ## ## ##"),
    *("+7 (9##) ###-##-##", "8 (9##) ###-##-##", "+86 13# #### ####", "13#-####-####", "010-########"),
    *("+81 3-####-####", "03-####-####", "090-####-####", "010-####-####", "+91 9#### #####"),
    *("+55 11 9####-####", "+971 50 ### ####", "+61 4## ### ###", "(+34) 6## ### ###"),
]


def some(rng, alphabet, count):
    return "".join(rng.choices(alphabet, k=count))


def email(rng):
    name = rng.choice([".", "_", "+", "-", ""]).join(
        some(rng, ascii_lowercase, rng.randint(2, 8)) for _ in "ab"
    )
    host = rng.choice(["gmail.com", "mail.ru", "163.com", "cs.uni-bonn.de", "example.co.jp", "EXAMPLE.ORG"])
    return f"{name}{rng.choice(['', '7', '1984'])}@{host}"


def ip(rng):
    if rng.random() < 0.3:
        groups = [f"{rng.randrange(1 << 16):x}" for _ in range(7)]
        return "2a02:" + rng.choice([":".join(groups), f"{groups[0]}::{groups[1]}"])
    first = rng.choice([3, 8, 13, 23, 52, 77, 104, 151, 185, 212])
    return ".".join(map(str, [first, rng.randrange(256), rng.randrange(256), rng.randrange(1, 255)]))


def phone(rng):
    choices = {"#": digits, "N": digits[2:]}
    return "".join(rng.choice(choices.get(mark, mark)) for mark in rng.choice(PHONES))


def card(rng):
    prefix, length = rng.choice([("4", 16), ("51", 16), ("2221", 16), ("37", 15), ("6011", 16), ("62", 19)])
    body = prefix + some(rng, digits, length - len(prefix) - 1)
    weighted = "".join(str(int(digit) * (2 - place % 2)) for place, digit in enumerate(body[::-1]))
    number = body + str(-sum(map(int, weighted)) % 10)
    cuts = [0, 4, 10] if length == 15 else list(range(0, length, 4))
    return rng.choice(["", " ", "-"]).join(number[a:b] for a, b in zip(cuts, [*cuts[1:], length]))


def private_key(rng, line_end="\n"):
    name = rng.choice(["RSA ", "EC ", "OPENSSH ", ""]) + "PRIVATE" + " KEY"
    lines = [some(rng, BASE64, 64) for _ in range(rng.randint(2, 25))]
    return line_end.join([f"-----BEGIN {name}-----", *lines, "Qg==", f"-----END {name}-----"])


def secret(rng):
    if rng.random() < 0.1:
        return private_key(rng, rng.choice(["\n", "\r\n", "\\n"]))
    prefix, alphabet, length = rng.choice(
        [
            ("AKIA", ascii_uppercase + "234567", 16),
            ("AIza", URL_SAFE, 35),
            ("abc8Q~", URL_SAFE, 34),
            ("hf_", ascii_letters, 34),
            ("ghp_", ALPHANUMERIC, 36),
            ("github_pat_", ALPHANUMERIC + "_", 82),
            ("glpat-", URL_SAFE, 20),
            ("sk-", ALPHANUMERIC, 48),
            ("sk-proj-", URL_SAFE, 156),
            ("sk-ant-api03-", URL_SAFE, 95),
            (f"xoxb-{some(rng, digits, 12)}-{some(rng, digits, 13)}-", ALPHANUMERIC, 24),
            ("sk_live_", ALPHANUMERIC, 24),
        ]
    )
    return prefix + some(rng, alphabet, length)


def named_secret(rng):
    """With what stands before and after it."""
    return rng.choice(
        [
            ("aws_secret_access_key = ", some(rng, BASE64, 40), ""),
            ("AccountName=logs;AccountKey=", some(rng, BASE64, 86) + "==", ";"),
            ("postgres://admin:", some(rng, ALPHANUMERIC + "!%@", 14), "@db.example.com:5432/shop"),
        ]
    )


def planted(rng, items):
    """A text, and its spans."""
    text, spans = "", []
    for _ in range(items):
        make = rng.choice([email, ip, phone, card, secret, named_secret])
        name, item, rest = make(rng) if make is named_secret else ("", make(rng), "")
        before, after = rng.choice(SETTINGS)
        text += before + name
        spans.append((len(text), len(text) + len(item), make.__name__.removeprefix("named_")))
        text += item + rest + after
    return text, spans
