"""Components of the learner: the optimizer, weight averaging, replay storage, prefetching and recentering."""
