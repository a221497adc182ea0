"""Scores by case and method, stored as JSON so that each peer is measured only once."""

import json
import time
from importlib.metadata import packages_distributions, version
from importlib.util import find_spec

import pandas as pd


class ScoreCache:
    """A mapping ``{case: {method: {metric: value}}}``, stored in ``options.cache`` if it is set.

    The first word of a method's name is its library.
    """

    def __init__(self, options):
        self.path, self.selected_methods = options.cache, options.methods
        self.scores = {}
        self._read_file()

    def _read_file(self):
        if self.path is not None and self.path.exists():
            self.scores = json.loads(self.path.read_text())

    def _store_scores(self, case, method, scores):
        # A run in another environment may have added scores since the last read.
        self._read_file()
        self.scores.setdefault(case, {})[method] = scores
        if self.path is not None:
            temporary_path = self.path.with_suffix(".tmp")
            temporary_path.write_text(json.dumps(self.scores, indent=1, sort_keys=True))
            temporary_path.replace(self.path)

    def _needs_measurement(self, case, method):
        library = method.split()[0]
        if self.selected_methods and not method.startswith(tuple(self.selected_methods)):
            return False
        is_cached = method in self.scores.get(case, {})
        return library == "sgbt" or (not is_cached and find_spec(library) is not None)

    def measure_case(self, case, methods, *arguments):
        """Call the selected ``methods`` with ``arguments``, except for peers that are cached.

        Return all scores of ``case``, including the cached ones, with one row per method.
        """
        for method, measure in methods.items():
            if self._needs_measurement(case, method):
                start_time = time.process_time()
                scores = measure(*arguments)
                scores["cpu seconds"] = time.process_time() - start_time
                if is_peer(method):
                    scores["version"] = version(packages_distributions()[method.split()[0]][0])
                self._store_scores(case, method, scores)
        return pd.DataFrame.from_dict(self.scores.get(case, {}), orient="index")

    def measure_splits(self, case, methods, splits, n_threads):
        """Return the scores on ``splits``, pairs of seed and split, indexed by seed and method."""
        return pd.concat(
            {
                seed: self.measure_case(f"{case}/{seed}", methods, split, seed, n_threads)
                for seed, split in splits
            },
            names=["seed", "method"],
        )


def is_peer(method):
    return not method.startswith("sgbt")
