"""The `demo` graph: generated family trees, whose relations follow known rules.

grandparent_of = parent_of, then parent_of
aunt_or_uncle_of = sibling_of, then parent_of
married_to and sibling_of are symmetric; a couple and its children live in one town
"""

import random
from dataclasses import replace
from itertools import permutations, product

from neuralkg_sf.data.dataset import Dataset, NamedTriple
from neuralkg_sf.data.splitting import split_triples

_GIVEN_NAMES = """Ada Ben Cleo Dev Elsa Femi Gus Hana Ivo June Kai Lena Milo Nia Omar Pia Quin Rosa
    Sami Tess Uma Vik Wren Xia Yuri Zoe""".split()
_SURNAMES = [
    start + end
    for start, end in product(("Ash", "Birch", "Elm", "Fern", "Oak", "Reed"), ("by", "ley", "ton"))
]
_TOWNS = ["Northgate", "Eastmere", "Southfold", "Westhaven", "Highmoor", "Lowbridge"]
_SEED = 7


def _generate_family(surname: str, rng: random.Random) -> list[NamedTriple]:
    """Return the triples of three generations: a couple, its children and grandchildren."""
    unused_names = [
        f"{given} {surname}" for given in sorted(_GIVEN_NAMES, key=lambda _: rng.random())
    ]
    triples: list[NamedTriple] = []

    def add_household(founder: str) -> tuple[list[str], list[str]]:
        couple = [founder, unused_names.pop()]
        children = [unused_names.pop() for _ in range(2 + (rng.random() < 0.5))]
        triples.extend((a, "married_to", b) for a, b in permutations(couple))
        triples.extend((a, "parent_of", b) for a, b in product(couple, children))
        triples.extend((a, "sibling_of", b) for a, b in permutations(children, 2))
        return couple, children

    def assign_town(people: list[str]) -> None:
        town = _TOWNS[int(rng.random() * len(_TOWNS))]
        triples.extend((person, "lives_in", town) for person in people)

    grandparents, parents = add_household(unused_names.pop())
    assign_town(grandparents)
    for parent in parents:
        couple, children = add_household(parent)
        assign_town(couple + children)
        siblings = [sibling for sibling in parents if sibling != parent]
        triples.extend((a, "grandparent_of", b) for a, b in product(grandparents, children))
        triples.extend((a, "aunt_or_uncle_of", b) for a, b in product(siblings, children))
    return triples


def build_demo_dataset() -> Dataset:
    """Return the demo graph with its fixed split."""
    rng = random.Random(_SEED)  # Only random() is used, which is stable across Python versions.
    triples = [triple for surname in _SURNAMES for triple in _generate_family(surname, rng)]
    dataset = Dataset.from_names({"train": triples})
    train, valid, test = split_triples(dataset.train, 0.1, 2, _SEED, group_mirrors=False)
    return replace(dataset, train=train, valid=valid, test=test)
