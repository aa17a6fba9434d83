"""Evaluates an inductive model on a graph with new entities, under both published protocols.

python scripts/inductive.py RUN WN18RR_v1_ind
"""

import argparse

from scipy.stats import hypergeom

import neuralkg_sf

# The test graph of each inductive benchmark, by its training graph.
INDUCTIVE_TEST_GRAPHS = {"WN18RR_v1": "WN18RR_v1_ind", "fb237_v1": "fb237_v1_ind"}


def evaluate_inductive(
    run: neuralkg_sf.Run | neuralkg_sf.NodeRun, dataset_name: str
) -> dict[str, float]:
    """Return the MRR against all entities, and the expected Hits@10 against 50 negatives.

    Args:
        run: A link-prediction run of an inductive model.
        dataset_name: The graph whose test triples are ranked.

    Raises:
        UserError: If the run cannot be applied to that graph.
    """
    if not isinstance(run, neuralkg_sf.Run):
        raise neuralkg_sf.UserError(f"{run.path} is not a link-prediction run.")
    ranks = run.on(dataset_name=dataset_name).ranks()
    # The probability that at most 9 of 50 sampled, filtered negatives outrank the answer.
    hit_probability = hypergeom.cdf(9, ranks["candidates"] - 1, (ranks["rank"] - 1).round(), 50)
    return {
        "MRR against all entities": float((1 / ranks["rank"]).mean()),
        "Hits@10 against 50 negatives": float(hit_probability.mean()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="A run directory.")
    parser.add_argument("dataset_name", help="The test graph.")
    arguments = parser.parse_args()
    metrics = evaluate_inductive(neuralkg_sf.load(arguments.run), arguments.dataset_name)
    for name, value in metrics.items():
        print(f"{name} {value:.3f}")


if __name__ == "__main__":
    main()
