#!/usr/bin/env python3
"""Scores a Parquet data set with Dask, with one runtime in each worker process.

The model takes a matrix of float32 with a row for each record. The columns of its first output are
added to the data set as `score_0`, `score_1` and so on.
"""

from __future__ import annotations

import argparse
import functools
from pathlib import Path
from typing import cast

import dask.dataframe as dd
import gpulanes
import numpy as np
import pandas as pd
from distributed import Client, WorkerPlugin, get_worker


class Scorer(WorkerPlugin):
    """Loads the model in each worker, also in one that joins later or is restarted.

    A runtime cannot be sent to another process, so the plugin carries the model's bytes.
    """

    name = "gpulanes"

    def __init__(self, model: bytes, device: str, dtype: str, batch: int) -> None:
        self.source, self.device, self.dtype, self.batch = model, device, dtype, batch

    def setup(self, worker: object) -> None:
        runtime = gpulanes.shared_runtime(self.device)
        self.model = gpulanes.Model(runtime, self.source, dtype=self.dtype)


def score(frame: pd.DataFrame, features: list[str]) -> pd.DataFrame:
    scorer = cast(Scorer, get_worker().plugins[Scorer.name])
    model, batch = scorer.model, scorer.batch
    # Each shape needs a graph of its own, so the last batch is padded to the size of the others.
    batches = max(1, -(-len(frame) // batch))
    rows = np.zeros((batches * batch, len(features)), np.float32)
    rows[: len(frame)] = frame[features].to_numpy(np.float32, na_value=np.nan)
    futures = [model.submit({model.inputs[0].name: part}) for part in np.split(rows, batches)]
    scores = np.concatenate([it.wait()[0].reshape(batch, -1) for it in futures])[: len(frame)]
    return frame.assign(**{f"score_{index}": column for index, column in enumerate(scores.T)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("input", help="a Parquet file or folder")
    parser.add_argument("output", help="the folder to write")
    parser.add_argument("--features", nargs="+", required=True, help="the model's columns")
    parser.add_argument("--scheduler", help="a cluster's address [default: local processes]")
    parser.add_argument("--workers", type=int, default=2, help="how many local processes")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--batch", type=int, default=1024, help="records in one run")
    options = parser.parse_args()
    local = {"n_workers": options.workers, "threads_per_worker": 2, "dashboard_address": None}
    with Client(options.scheduler) if options.scheduler else Client(**local) as client:
        model = options.model.read_bytes()
        client.register_plugin(Scorer(model, options.device, options.dtype, options.batch))
        records = dd.read_parquet(options.input)
        scoring = functools.partial(score, features=options.features)
        columns = client.submit(scoring, records.head(0)).result()
        records.map_partitions(scoring, meta=columns).to_parquet(options.output)


if __name__ == "__main__":
    main()
