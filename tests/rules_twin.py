"""The measurements of `--with rules`, for one text, a character and a word at a time."""

import re
from collections import Counter

from tokenmill.curate.scorers.rules import characters as c
from tokenmill.curate.scorers.rules.words import ABBREVIATIONS, ADDRESS, CONTRACTIONS

STOP_WORDS = {"the", "be", "to", "of", "and", "that", "have", "with"}


def has(character, traits):
    return bool(c.traits_of(character) & traits)


def is_in_dots(text, at):
    return text[at] == "." and "." in (text[at - 1], text[at + 1])


def is_prefix(text, at):
    is_plus = text[at] == "+" and not has(text[at + 1], c.DIGIT)
    return has(text[at], c.PREFIX) or is_in_dots(text, at) or is_plus


def is_suffix(text, at):
    if has(text[at], c.SUFFIX) or is_in_dots(text, at):
        return True
    last, second_last = text[at - 1], text[at - 2]
    if text[at] != ".":
        return text[at] in "+%$£€¥" and has(last, c.DIGIT)
    if any(
        text[:at].endswith(each) and has(text[at - len(each) - 1], c.SPACE | c.PREFIX)
        for each in ABBREVIATIONS
    ):
        return False
    if has(last, c.LOWER) and (has(second_last, c.SPACE | c.PREFIX) or second_last == "."):
        return False
    is_after_capitals = has(last, c.UPPER) and has(second_last, c.UPPER)
    return has(last, c.LOWER | c.DIGIT | c.SUFFIX | c.HYPHEN) or last in "%+" or is_after_capitals


def is_infix(before, sign, after):
    return (
        has(sign, c.ICON)
        or (sign in "+-*^" and has(before, c.DIGIT) and (has(after, c.DIGIT) or after == "-"))
        or (sign == "." and has(before, c.LOWER | c.QUOTE) and has(after, c.UPPER | c.QUOTE))
        or (sign == "," and before.isalpha() and after.isalpha())
        or (sign in ":<>=/" and has(before, c.LETTER | c.DIGIT) and after.isalpha())
    )


def cuts_in_core(core):
    cuts = set()
    for match in re.finditer(r"\.\.+|[-–—~]+|.", core, re.DOTALL):
        start, stop = match.span()
        before, after = f" {core}"[start], f"{core} "[stop]
        is_dash = (
            match[0][0] in "-–—~"
            and stop - start <= 3
            and has(before, c.LETTER | c.DIGIT)
            and after.isalpha()
        )
        if is_dash or match[0].startswith(".."):
            cuts |= {start, stop}
    for at, sign in enumerate(core):
        if is_infix(f" {core}"[at], sign, f"{core} "[at + 1]):
            cuts |= {at, at + 1}
    if re.match(ADDRESS, core, re.ASCII):
        cuts = set()
    if ending := re.search(f"((?<=.)['’]({'|'.join(CONTRACTIONS)})|n['’]t)$", core):
        cuts.add(ending.start())
    return cuts


def words_of_part(part):
    text = f"     {part}     "
    first, last = 5, 5 + len(part)
    start, stop = first, last
    while is_prefix(text, start):
        start += 1
    while is_suffix(text, stop - 1):
        stop -= 1
    cuts = {
        *range(first, start + 1),
        *range(stop, last),
        *(start + at for at in cuts_in_core(text[start:stop])),
    }
    words = [part[0]]
    for at in range(first + 1, last):
        is_unspaced = has(text[at], c.UNSPACED) or has(text[at - 1], c.UNSPACED)
        if (at in cuts and text[at - 1 : at + 1] != "..") or (is_unspaced and not has(text[at], c.COMBINING)):
            words.append("")
        words[-1] += text[at]
    return words


def words_of(text):
    return [word for part in text.split() for word in words_of_part(part)]


def duplicates(things):
    return [thing for at, thing in enumerate(things) if thing in things[:at]]


def size(things):
    return sum(map(len, things))


def share(part, whole):
    return part / whole if whole else 0


def ngrams(words, n):
    return [tuple(words[at : at + n]) for at in range(len(words) - n + 1)]


def top_ngram(words, n):
    return sum(len(" ".join(gram)) * count for gram, count in Counter(ngrams(words, n)).most_common(1))


def duplicate_ngrams(words, n):
    stretches, seen = [], set()
    for at, gram in enumerate(ngrams(words, n)):
        if gram in seen and stretches and at < stretches[-1][1]:
            stretches[-1][1] = at + n
        elif gram in seen:
            stretches.append([at, at + n])
        seen.add(gram)
    return sum(size(words[start : stop - (stop - start) % n]) for start, stop in stretches)


def measurements(text):
    words = words_of(text)
    proper = [word for word in words if any(has(each, c.WORDLIKE) for each in word)]
    all_lines = [line.strip() for line in text.splitlines()]
    lines, paragraphs = re.split("\n+", text), re.split("\n\n+", text.strip())
    filled = [line for line in text.split("\n") if line.strip()]
    return {
        "words": len(proper),
        "mean_word_length": share(size(proper), len(proper)),
        "hashes_per_word": share(text.count("#"), len(words)),
        "ellipses_per_word": share(text.count("...") + text.count("…"), len(words)),
        "bullet_lines": share(sum(line.startswith(("-", "•")) for line in all_lines), len(all_lines)),
        "ellipsis_lines": share(sum(line.endswith(("...", "…")) for line in all_lines), len(all_lines)),
        "alphabetic_words": share(sum(any(map(str.isalpha, word)) for word in words), len(words)),
        "stop_words": len(STOP_WORDS.intersection(words)),
        "duplicate_paragraphs": share(len(duplicates(paragraphs)), len(paragraphs)),
        "duplicate_paragraph_chars": share(size(duplicates(paragraphs)), len(text)),
        "duplicate_lines": share(len(duplicates(lines)), len(lines)),
        "duplicate_line_chars": share(size(duplicates(lines)), len(text)),
        **{f"top_{n}gram_chars": share(top_ngram(words, n), len(text)) for n in (2, 3, 4)},
        **{f"duplicate_{n}gram_chars": share(duplicate_ngrams(words, n), len(text)) for n in range(5, 11)},
        "punctuated_lines": share(sum(has(line[-1], c.TERMINAL) for line in filled), len(filled)),
        "short_lines": share(sum(len(line) <= 30 for line in filled), len(filled)),
        "fineweb_duplicate_chars": share(size(duplicates(filled)), len(text.replace("\n", ""))),
        "newlines_per_word": share(text.count("\n"), len(words)) if words else text.count("\n"),
    }
