// Growing one tree, many leaves at a time. Launched by growth.py. Twins: jaxboost/trees/grow.py and best_first.py.
//
// After `plant`, a pass is `route`, `histogram`, `search` and `choose`. Then `finish` writes the tree.
//
// Defined by the caller, beside those of block.cuh:
//   PLANES  statistics of a row: its gradients, its curvature and a count
//   STRIP   columns that a block counts, a power of two up to 32
//   and the sizes that draft.cuh checks
#include "choose.cuh"
#include "rows.cuh"
#include "search.cuh"
