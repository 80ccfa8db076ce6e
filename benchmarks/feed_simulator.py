"""`python -m benchmarks.feed_simulator` writes the simulated readers of the bundled feed."""

import random
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pandas as pd

FEED_DIRECTORY = Path(__file__).parents[1] / "datasets" / "feed"
_USER_COUNT, _DAY_COUNT = 200, 73
_START = datetime(2026, 1, 1, tzinfo=UTC)


def simulate_feed(items: pd.DataFrame, seed: int = 0) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Returns users and events. A reader prefers two topics, appealing items and recent ones."""
    rng, topics = random.Random(seed), sorted(set(items["topic"]))
    appeals = [rng.lognormvariate(0, 0.6) for _ in range(len(items))]
    release_times = pd.to_datetime(items["available_from"], utc=True)
    catalog = list(zip(items["item_id"], items["topic"], release_times, appeals, strict=True))
    users, events = [], []
    for index in range(_USER_COUNT):
        user_id, affinities = f"u{index:03}", dict(zip(rng.sample(topics, 2), (20, 8), strict=True))
        users.append((user_id, rng.choice(["web", "app"]), str(index % 20 != 19).lower()))
        is_late_arrival, seen_ids = rng.random() < 0.12, set()
        first_day, event_count = (
            (59, rng.randint(1, 3)) if is_late_arrival else (0, rng.randint(4, 12))
        )
        for day in sorted(rng.uniform(first_day, _DAY_COUNT) for _ in range(event_count)):
            time = _START + timedelta(days=day)
            weights = {
                item_id: appeal * affinities.get(topic, 1) * (2 if (time - start).days < 14 else 1)
                for item_id, topic, start, appeal in catalog
                if start <= time and item_id not in seen_ids
            }
            [item_id] = rng.choices(list(weights), list(weights.values()))
            seen_ids.add(item_id)
            events.append((user_id, item_id, f"{time:%Y-%m-%dT%H:%M:%SZ}"))
    return (
        pd.DataFrame(users, columns=["user_id", "platform", "allow_external"]),
        pd.DataFrame(events, columns=["user_id", "item_id", "timestamp"]).sort_values("timestamp"),
    )


if __name__ == "__main__":
    tables = simulate_feed(pd.read_csv(FEED_DIRECTORY / "items.csv", dtype=str))
    for name, table in zip(("users", "events"), tables, strict=True):
        table.to_csv(FEED_DIRECTORY / f"simulated-{name}.csv", index=False, lineterminator="\n")
