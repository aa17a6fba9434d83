"""The test results that the SF-GNN paper reports: MRR in its Table 3, accuracy in its Table 2."""

_METHODS = ("base", "dense", "fa", "ordered", "sf")
_MRR = {
    ("WN18RR", "RGCN"): (0.376, 0.383, 0.385, 0.390, 0.406),
    ("WN18RR", "CompGCN"): (0.453, 0.457, 0.454, 0.457, 0.458),
    ("WN18RR", "NBFNet"): (0.548, 0.548, 0.542, 0.545, 0.548),
    ("FB15K237", "RGCN"): (0.252, 0.258, 0.265, 0.291, 0.316),
    ("FB15K237", "CompGCN"): (0.316, 0.341, 0.341, 0.342, 0.343),
    ("FB15K237", "NBFNet"): (0.416, 0.420, 0.417, 0.419, 0.422),
}
_NODE_ARMS = [
    (model, method) for model in ("GAT", "GraphSAGE", "OrderedGNN") for method in ("base", "sf")
]
_ACCURACY_PERCENT = {
    "Texas": (52.16, 70.32, 82.43, 84.11, 86.22, 87.17),
    "Wisconsin": (49.41, 68.63, 81.18, 79.24, 88.04, 89.41),
    "Actor": (27.44, 31.58, 34.23, 34.66, 37.99, 38.43),
    "Squirrel": (40.72, 43.72, 41.61, 68.55, 62.44, 62.21),
    "Chameleon": (60.26, 65.26, 58.73, 75.87, 72.28, 73.02),
    "Cornell": (61.89, 67.82, 75.95, 79.62, 87.03, 87.75),
    "CiteSeer": (76.55, 77.18, 76.04, 77.91, 77.31, 79.16),
    "PubMed": (86.33, 88.65, 88.45, 89.70, 90.15, 90.89),
    "Cora": (87.30, 87.80, 86.90, 87.82, 88.37, 88.97),
}

# By dataset, model and method.
PAPER_RESULTS = {
    (*pair, method): value
    for pair, row in _MRR.items()
    for method, value in zip(_METHODS, row, strict=True)
} | {
    (dataset, *arm): value / 100
    for dataset, row in _ACCURACY_PERCENT.items()
    for arm, value in zip(_NODE_ARMS, row, strict=True)
}
