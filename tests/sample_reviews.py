"""Made-up reviews in plain English, long enough to pass the quality rules. Those with an even number are glad."""

import random

_GLAD = ["wonderful", "delightful", "superb", "lovely", "excellent", "charming", "brilliant", "splendid"]
_SORRY = ["awful", "dreadful", "boring", "terrible", "miserable", "horrible", "disappointing", "poor"]
_THINGS = ["story", "music", "garden", "kitchen", "ending", "service", "weather", "journey", "room", "dinner"]
_PEOPLE = ["sister", "neighbour", "father", "teacher", "friend", "cousin", "daughter", "uncle"]
_SENTENCES = [
    "My {person} thought that the {thing} was {mood} from start to finish.",
    "We have seldom come across such a {mood} {thing} in this town.",
    "It was a {mood} evening, with a {thing} to match.",
    "Even our {person} called the {thing} {mood} on the way home.",
    "After an hour or two the {thing} seemed simply {mood} to us.",
    "Anyone who asks will hear how {mood} their {thing} is.",
    "Last spring a {person} of mine found the {thing} just as {mood}.",
]


def reviews(count):
    rng, texts = random.Random(0), []
    for number in range(count):
        moods = _SORRY if number % 2 else _GLAD
        sentences = [
            each.format(person=rng.choice(_PEOPLE), thing=rng.choice(_THINGS), mood=rng.choice(moods))
            for each in rng.sample(_SENTENCES, 6)
        ]
        texts.append(" ".join(sentences))
    return texts
