# Table 3's R-GCN rows on WN18RR at the paper's depths, and two controls at the depth of SF.
recipes: config/paper/WN18RR/RGCN.yaml
grids:
  - {method: base, num_layers: [2, 4]}
  - {method: sf, gate: [learned, random], num_layers: 4}
