"""Identifies the visitor behind a row, across a login and across a user's sessions."""

import polars as pl

# The key of the session of a row with hashed ids. A user without a `session_id` is one session at a time.
SESSION_KEY = pl.coalesce("session_id", "user_id")


def hash_ids(*names: str) -> list[pl.Expr]:
    """Replace the id columns `names` with 64-bit hashes, which take a fraction of the memory. Nulls stay null.

    The seed of `user_id` and `group_id` differs, so that they never equal a session or an item with the same id.
    """
    seeds = {name: int(name in ("user_id", "group_id")) for name in names}
    return [pl.when(pl.col(name).is_not_null()).then(pl.col(name).hash(seed)) for name, seed in seeds.items()]


def find_logins(rows: pl.LazyFrame) -> pl.DataFrame:
    """Return the first `time` of each pair of `session_id` and `user_id` in `rows`."""
    pairs = rows.select("session_id", "user_id", "time").drop_nulls()
    return pairs.group_by("session_id", "user_id").agg(pl.col("time").min()).collect(engine="streaming")


def add_visitors(rows: pl.DataFrame, logins: pl.DataFrame) -> pl.DataFrame:
    """Add `visitor`: the row's user, else its session's latest or first login, else its session. Reorders `rows`."""
    logins = logins.lazy().select("session_id", "time", login=pl.col("user_id")).sort("time", "login").collect()
    first_logins = logins.group_by("session_id").agg(first_login=pl.col("login").first())
    anonymous = rows.filter(pl.col("user_id").is_null()).join(first_logins, "session_id", "left")
    # Only a shared device has several logins, and the as-of join is slow for millions of groups.
    shared = logins.filter(pl.col("session_id").is_duplicated())
    anonymous = anonymous.sort("time").join_asof(shared, on="time", by="session_id", check_sortedness=False)
    return pl.concat(
        [
            rows.filter(pl.col("user_id").is_not_null()).with_columns(visitor="user_id"),
            anonymous.select(*rows.columns, visitor=pl.coalesce("login", "first_login", "session_id")),
        ]
    )
