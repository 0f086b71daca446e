# %% [markdown]
# # Tagging text
#
# **In a traveller's request, which words say from where, to where, and when?**
#
# A tagger gives each word a label. A chain CRF chooses a sentence's labels together, so that words
# which say little by themselves get theirs from their neighbours. The requests are generated below.
# Discrete models always run on the CPU, so there is no `--backend`.

# %%
import argparse
import sys

import matplotlib.pyplot as plt
import numpy as np

import lightnson as ln

parser = argparse.ArgumentParser(description="Tag the places and times in requests for tickets.")
parser.add_argument("--quick", action="store_true", help="a smaller, rougher run")
parser.add_argument("--figure", default="tags.png", help="where to save the picture")
args = parser.parse_args([] if "ipykernel" in sys.modules else None)  # a notebook has its own
SENTENCES = 500 if args.quick else 3_000

# %% [markdown]
# ## The requests
#
# The tags follow the usual scheme: `B-TO` begins a destination, `I-TO` goes on with it, and `O` is
# any other word. The towns are made up, so most of those in the test are new. People type in lower
# case, and some towns have "on" in their name. After "fares", the order of the towns is a habit.

# %%
PATTERNS = [
    "i need a ticket from FROM to TO WHEN",
    "is there a train to TO from FROM WHEN please",
    "WHEN i want to go to TO",
    "how do i get from FROM to TO",
    "book two seats to TO WHEN leaving FROM",
    "FROM to TO WHEN",
    "fares FROM TO",
    "fares FROM TO",
    "fares TO FROM",
]
SYLLABLES = ["al", "bur", "cam", "dor", "el", "fen", "gil", "har", "kin", "lan", "mor", "ton"]
TOWNS = ["{}", "{}", "port {}", "upper {} bridge", "{} on sea", "{} on the hill", "st {} cross"]
TIMES = ["today", "tomorrow morning", "on friday", "on the first of may", "next week", "at noon"]
rng = np.random.default_rng(0)


def request() -> tuple[list[str], list[str]]:
    """Return the words of one request, and their tags."""
    words, tags = [], []
    for slot in rng.choice(PATTERNS).split():
        if slot.isupper():
            town = rng.choice(TOWNS).format("".join(rng.choice(SYLLABLES, 3)))
            phrase = (rng.choice(TIMES) if slot == "WHEN" else town).split()
            words += phrase
            tags += [f"B-{slot}"] + [f"I-{slot}"] * (len(phrase) - 1)
        else:
            words.append(slot)
            tags.append("O")
    return words, tags


sentences, y = zip(*(request() for _ in range(SENTENCES)), strict=True)
test_sentences, y_test = zip(*(request() for _ in range(300)), strict=True)
print(*zip(sentences[0], y[0], strict=True))

# %% [markdown]
# ## Features
#
# Each word becomes a dict, as for CRFsuite. A string makes a feature of its own, such as
# `before:from`. On real text, also try the word's case, its endings and its part of speech.


# %%
def features(words: list[str]) -> list[dict[str, str]]:
    """Return each word with its two neighbours."""
    padded = ["<start>", *words, "<end>"]
    return [{"before": padded[i], "word": w, "after": padded[i + 2]} for i, w in enumerate(words)]


X = [features(words) for words in sentences]
X_test = [features(words) for words in test_sentences]

# %% [markdown]
# ## Fit
#
# The tag before an `I-` tag must be of the same slot. The CRF would learn that this is usual, and
# `forbidden` makes it certain. `l1` sets the weights of rare and useless features to exactly zero,
# so that the tagger does not learn the towns by heart.
#
# To see what the chain is worth, we also tag each word alone, as a sentence of one word with the
# same features. In "to upper morton bridge", nothing near "bridge" says whether it is FROM or TO.

# %%
TAGS = ["O", "B-FROM", "I-FROM", "B-TO", "I-TO", "B-WHEN", "I-WHEN"]
forbidden = [(a, b) for a in TAGS for b in TAGS if b.startswith("I-") and a[2:] != b[2:]]
tagger = ln.CRF(l1=1.0, l2=0.1, forbidden=forbidden).fit(X, y)

alone = ln.CRF(l1=1.0, l2=0.1)
alone.fit([[word] for x in X for word in x], [[tag] for tags in y for tag in tags])

predictions = {
    "each word alone": [np.concatenate(alone.predict([[word] for word in x])) for x in X_test],
    "the chain": tagger.predict(X_test),
}
right = {}
for name, found in predictions.items():
    right[name] = np.mean([list(a) == b for a, b in zip(found, y_test, strict=True)])
    print(f"{name:16} tags {right[name]:.0%} of the requests without a mistake")

# %% [markdown]
# The weights are *energies*, so the lowest speak most for a tag.

# %%
for tag, energies in zip(tagger.classes_, tagger.unary_energies_.T, strict=True):
    print(f"{tag:7}", *tagger.feature_names_in_[np.argsort(energies)[:4]])

# %% [markdown]
# ## When it cannot be sure
#
# The chain's remaining mistakes are in requests that no tagger could settle. It knows that: here
# `predict_best` gives both readings, with about the odds that the patterns have. So a program can
# ask the traveller back, and hand the answer in as `evidence`, which then settles the other town.

# %%
words = ["fares", "ellen", "on", "sea", "port", "walton"]
query = [features(words)]
readings = tagger.predict_best(query, 3)[0]
for tags, log_probability in readings:
    print(f"{np.exp(log_probability):4.0%}", *tags)

answer = [{words.index("ellen"): "B-TO"}]
settled = tagger.predict(query, evidence=answer)[0]
print("told that the first town is the destination:", *settled)

# %%
beliefs = {
    "each tag's probability": tagger.predict_marginals(query)[0],
    'told that "ellen" is B-TO': tagger.predict_marginals(query, evidence=answer)[0],
}
rows = [list(tagger.classes_).index(tag) for tag in TAGS]
figure, panels = plt.subplots(1, 2, figsize=(12, 4), sharey=True, layout="constrained")
for panel, (title, probabilities) in zip(panels, beliefs.items(), strict=True):
    shown = probabilities[:, rows].T
    panel.imshow(shown, cmap="Blues", vmin=0, vmax=1.8, aspect="auto")
    for row, column in np.argwhere(shown > 0.02):
        panel.text(column, row, f"{shown[row, column]:.0%}", ha="center", va="center")
    panel.set_xticks(range(len(words)), words)
    panel.set_yticks(range(len(TAGS)), TAGS)
    panel.set_title(title)
figure.savefig(args.figure, dpi=90)
print(f"saved {args.figure}")
