"""Train a small recommender in PyTorch and FBGEMM, and record it for `parity check`.

python examples/recommender.py path/to/ratings.csv --out my-run
parity check my-run
"""

import argparse
import csv
from pathlib import Path

import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

import parity

DIM, BATCH = 32, 256


class Recommender(torch.nn.Module):
    """Predicts a rating from the embeddings of its user and its film."""

    def __init__(self, users: int, films: int) -> None:
        super().__init__()
        on_cpu = fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU
        self.tables = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
            [(users, DIM, *on_cpu), (films, DIM, *on_cpu)],
            optimizer=fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD,
            learning_rate=0.02,
            weight_decay=0.01,
            weight_decay_mode=fbgemm.WeightDecayMode.COUNTER,
            counter_based_regularization=fbgemm.CounterBasedRegularizationDefinition(
                counter_weight_decay_mode=fbgemm.CounterWeightDecayMode.ADAGRADW
            ),
        )
        self.tables.init_embedding_weights_uniform(-0.05, 0.05)
        self.dense = torch.nn.Sequential(
            torch.nn.Linear(2 * DIM, 100), torch.nn.ReLU(), torch.nn.Linear(100, 1)
        )

    def forward(self, users: torch.Tensor, films: torch.Tensor) -> torch.Tensor:
        ids = torch.cat([users, films])
        return self.dense(self.tables(ids, torch.arange(len(ids) + 1))).squeeze(1)


def read_ratings(path: Path) -> torch.Tensor:
    """User, film and stars from a MovieLens `ratings.csv`, as three rows."""
    columns = "userId", "movieId", "rating"
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.DictReader(file)
        if not set(columns) <= set(reader.fieldnames or ()):
            raise ValueError(f"line 1 must name the columns {','.join(columns)}")
        try:
            rows = [(int(r["userId"]), int(r["movieId"]), float(r["rating"])) for r in reader]
        except (TypeError, ValueError, csv.Error) as error:
            raise ValueError(f"line {reader.line_num}: {error}") from None
    if not rows:
        raise ValueError("there are no ratings")
    return torch.tensor(rows, dtype=torch.float64).T


def generate_ratings(count: int = 50_000) -> torch.Tensor:
    """Like `read_ratings`, with a few popular films and many rare ones."""
    users, films = torch.randint(500, (count,)), (5000 * torch.rand(count) ** 4).long()
    stars = 3.5 + torch.randn(500)[users] / 2 + torch.randn(5000)[films] / 2
    return torch.stack([users, films, (stars + torch.randn(count) / 2).clamp(0.5, 5)])


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a recommender and record its steps.")
    parser.add_argument("ratings", nargs="?", type=Path, help="a MovieLens ratings.csv")
    parser.add_argument("--out", type=Path, required=True, help="a new folder for the traces")
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    if arguments.ratings is None:
        print("no ratings.csv given: training on generated ratings")
    try:
        ratings = read_ratings(arguments.ratings) if arguments.ratings else generate_ratings()
    except (OSError, ValueError) as error:
        parser.error(f"{arguments.ratings}: {error}")
    users, films = (ids.unique(return_inverse=True)[1] for ids in ratings[:2])
    stars = ratings[2].float()

    model = Recommender(int(users.max()) + 1, int(films.max()) + 1)
    optimizer = torch.optim.AdamW(model.dense.named_parameters(), fused=True)
    try:
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, arguments.steps)
        parity.record(optimizer, arguments.out / "dense", steps=arguments.steps)
        parity.record(model.tables, arguments.out / "tables", steps=arguments.steps, full_every=50)
    except ValueError as error:
        parser.error(str(error))

    for step in range(arguments.steps):
        batch = torch.randint(len(stars), (BATCH,))
        loss = torch.nn.functional.mse_loss(model(users[batch], films[batch]), stars[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        if step % 50 == 0 or step == arguments.steps - 1:
            print(f"step {step:3}: mean squared error {loss.item():.4f}")


if __name__ == "__main__":
    main()
