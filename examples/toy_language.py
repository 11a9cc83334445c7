"""Made-up sentences for the text examples, so that they need no download."""

import numpy as np

THINGS = ["film", "plot", "cast", "music", "ending", "script"]
GOOD = ["good", "moving", "clever", "funny", "gripping"]
BAD = ["bad", "dull", "clumsy", "tiresome", "shallow"]
# These can be nouns or verbs, so a tagger has to look at their neighbours.
EITHER = ["fish", "watch", "book", "duck", "train", "play"]


def reviews(n_rows, seed=0):
    """Return texts and their verdicts. "not" turns a verdict round, so word order matters."""
    rng = np.random.default_rng(seed)
    texts, verdicts = [], []
    for _ in range(n_rows):
        praise, negated = rng.integers(2, size=2)
        opening = rng.choice(["", "Honestly, ", "I am not a critic, but ", "All in all "])
        word = rng.choice(GOOD if praise else BAD)
        texts.append(f"{opening}the {rng.choice(THINGS)} was {'not ' * negated}{word}.")
        verdicts.append("liked" if praise != negated else "disliked")
    return texts, verdicts


def tagged_sentences(n_rows, seed=0):
    """Return lists of words, and lists of their parts of speech."""
    rng = np.random.default_rng(seed)

    def noun_phrase():
        adjectives = [(rng.choice(GOOD + BAD), "ADJ") for _ in range(rng.integers(3))]
        return [(rng.choice(["the", "a"]), "DET"), *adjectives, (rng.choice(EITHER), "NOUN")]

    def sentence():
        subject = noun_phrase() if rng.integers(2) else [(rng.choice(["we", "they"]), "PRON")]
        return [*subject, (rng.choice(EITHER), "VERB"), *noun_phrase() * rng.integers(2)]

    sentences = [sentence() for _ in range(n_rows)]
    words = [[str(word) for word, _ in pairs] for pairs in sentences]
    return words, [[tag for _, tag in pairs] for pairs in sentences]
